// How the library reads and fills a struct that has grown since the caller was compiled.
#include <gtest/gtest.h>

#include <array>

#include "src/api/structs.hpp"

namespace muon {
namespace {

struct Old {
  uint32_t struct_size = sizeof(Old);
  int32_t value = 0;
};

struct Grown {
  uint32_t struct_size;
  int32_t value;
  int64_t added;
};

}  // namespace

template <>
struct FirstSize<Grown> : std::integral_constant<size_t, sizeof(Old)> {};

namespace {

Grown* as_grown(Old* old) { return reinterpret_cast<Grown*>(old); }

TEST(StructGrowth, AnOlderCallersArrayIsReadAtItsOwnStrideWithZeroInTheNewField) {
  std::array<Old, 3> given{{{.value = 1}, {.value = 2}, {.value = 3}}};
  const std::vector<Grown> read = read_structs(as_grown(given.data()), 3, 3, "structs");
  ASSERT_EQ(read.size(), given.size());
  for (size_t index = 0; index < read.size(); ++index) {
    EXPECT_EQ(read[index].value, given.at(index).value);
    EXPECT_EQ(read[index].added, 0);
  }
}

TEST(StructGrowth, NothingIsWrittenPastAnOlderCallersStruct) {
  std::array<Old, 2> given{{{}, {.value = 7}}};
  fill_struct(as_grown(given.data()), sizeof(Old), {.value = 1, .added = -1});
  EXPECT_EQ(given[0].value, 1);
  write_struct(as_grown(given.data()), {.value = 2, .added = -1}, "a struct");
  EXPECT_EQ(given[0].value, 2);
  EXPECT_EQ(given[0].struct_size, sizeof(Old));
  EXPECT_EQ(given[1].struct_size, sizeof(Old));
  EXPECT_EQ(given[1].value, 7);
}

TEST(StructGrowth, AStructShorterThanItsFirstReleaseIsRefused) {
  Old given{.struct_size = 0};
  EXPECT_THROW(read_struct(as_grown(&given), "a struct"), Error);
}

}  // namespace
}  // namespace muon
