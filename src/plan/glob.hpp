#pragma once

#include <string_view>

namespace muon {

// Whether all of `name` matches `pattern`, with `*`, `?`, `[a-z]` and `[!a-z]` as in Python's
// fnmatchcase. Both are UTF-8. Unlike fnmatch(3), the answer does not depend on a rank's locale.
bool glob_matches(std::string_view pattern, std::string_view name);

}  // namespace muon
