// The choices that ops in `ops.def` take. In Python, each is its name as a string.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/error.hpp"

/// An enum that knows the names of its members.
#define FERRULE_MODE(Mode, ...)                   \
  enum class Mode : std::uint8_t { __VA_ARGS__ }; \
  constexpr std::string_view names_in(Mode) { return #__VA_ARGS__; }

namespace ferrule {

/// What a scatter makes of an element and its update.
FERRULE_MODE(Combine, replace, add, multiply, minimum, maximum)
/// Repeats the last element, mirrors the axis about that element, or goes on from the other end.
FERRULE_MODE(PadMode, edge, reflect, wrap)
FERRULE_MODE(Interpolation, nearest, linear, cubic)
/// What a grid finds outside the image.
FERRULE_MODE(GridPadding, zeros, border, reflection)
FERRULE_MODE(LossReduction, none, sum, mean)

namespace detail {
/// Takes apart a list of names that the preprocessor has made a string of.
inline std::vector<std::string> split_names(std::string_view list) {
  std::vector<std::string> names(1);
  for (const char letter : list) {
    if (letter == ',') {
      names.emplace_back();
    } else if (letter != ' ') {
      names.back() += letter;
    }
  }
  return names;
}
}  // namespace detail

/// Throws `ModelError` if no member has this name.
template <class Mode>
Mode mode_named(std::string_view name) {
  const std::vector<std::string> names = detail::split_names(names_in(Mode{}));
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Mode>(i);
  }
  throw ModelError("'" + std::string(name) + "' is not one of " + std::string(names_in(Mode{})));
}

}  // namespace ferrule
