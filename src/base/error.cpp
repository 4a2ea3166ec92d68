#include "src/base/error.hpp"

#include <new>
#include <system_error>

namespace muon {

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {MUON_ERROR_OUT_OF_MEMORY, "out of host memory"};
  } catch (const std::system_error& error) {
    const bool exhausted = error.code() == std::errc::resource_unavailable_try_again;
    return {exhausted ? MUON_ERROR_OUT_OF_MEMORY : MUON_ERROR_INTERNAL,
            concat(exhausted ? "cannot start a thread: " : "system error: ", error.what())};
  } catch (const std::exception& error) {
    return {MUON_ERROR_INTERNAL, concat("internal error: ", error.what())};
  } catch (...) {
    return {MUON_ERROR_INTERNAL, "an exception of unknown type was thrown"};
  }
}

}  // namespace muon
