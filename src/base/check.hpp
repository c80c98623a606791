#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "ferrule/error.hpp"

namespace ferrule {

/// Reports the user's mistake. `Kind` says whose: the model's by default.
template <class Kind = ModelError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Kind(fmt::format(format, std::forward<Args>(args)...));
}

/// Puts `prefix`, such as the name of a file, before the message of a `ModelError` from `action`.
template <class Action>
auto prefixing_errors(std::string_view prefix, Action action) {
  try {
    return action();
  } catch (const ModelError& error) {
    fail("{}{}", prefix, error.what());
  }
}

/// Reports a failed allocation in `action` as the `DeviceError` that a large one gives.
template <class Action>
auto reporting_out_of_memory(Action action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    fail<DeviceError>("out of memory");
  }
}

[[noreturn]] void internal_error(std::string_view what, const char* file = __builtin_FILE(),
                                 int line = __builtin_LINE());

/// Guards an invariant of the compiler itself.
inline void ensure(bool holds, std::string_view what, const char* file = __builtin_FILE(),
                   int line = __builtin_LINE()) {
  if (!holds) internal_error(what, file, line);
}

}  // namespace ferrule
