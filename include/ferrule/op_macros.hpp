// The preprocessor's part in reading `ops.def`.
#pragma once

#include <string_view>
#include <tuple>
#include <type_traits>

/// FERRULE_EACH(f, (a, b), (c, d)) is f(a, b), f(c, d), for up to eight parameters.
#define FERRULE_EACH(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_2(f, __VA_ARGS__))
#define FERRULE_EACH_2(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_3(f, __VA_ARGS__))
#define FERRULE_EACH_3(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_4(f, __VA_ARGS__))
#define FERRULE_EACH_4(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_5(f, __VA_ARGS__))
#define FERRULE_EACH_5(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_6(f, __VA_ARGS__))
#define FERRULE_EACH_6(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_7(f, __VA_ARGS__))
#define FERRULE_EACH_7(f, first, ...) f first __VA_OPT__(, FERRULE_EACH_8(f, __VA_ARGS__))
#define FERRULE_EACH_8(f, last) f last

// A row's (type, name, default) in a declaration, in a definition, and in a call.
#define FERRULE_PARAMETER_WITH_DEFAULT(type, name, ...) detail::Passed<type> name __VA_OPT__(= __VA_ARGS__)
#define FERRULE_PARAMETER(type, name, ...) detail::Passed<type> name
#define FERRULE_ARGUMENT(type, name, ...) name

/// Lists every field of a struct of options, in order. Each is a keyword in Python, and an argument of the definition.
#define FERRULE_KEYWORDS(...)                                \
  static constexpr std::string_view keywords = #__VA_ARGS__; \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace ferrule::detail {

/// Numbers and enums go by value, and all else by reference.
template <class T>
using Passed = std::conditional_t<std::is_scalar_v<T>, T, const T&>;

template <class T>
concept HasKeywords = requires { T::keywords; };

}  // namespace ferrule::detail
