// The words and punctuation of MLIR text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/check.hpp"

namespace ferrule::mlir {

/// Each function first skips spaces, comments and `loc(...)`.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// 0 at the end.
  char peek();
  /// Takes this word or punctuation if it comes next.
  bool accept(std::string_view token);
  void expect(std::string_view token);
  /// Letters, digits and `_$.`, after any of `%@^#!`.
  std::string_view word();
  /// A number as it is written.
  std::string_view number();
  std::string string();
  /// The digits of one size in a tensor type, or "?" or "*", with the `x` after it.
  std::optional<std::string_view> dimension();
  /// Skips one bracketed group, with those inside it.
  void skip_group();
  /// Skips the rest of the line, and of the groups that open in it.
  void skip_line();
  /// What is inside a `loc(...)` that comes next. Empty if none does.
  std::string_view location();

  /// Calls `item` for each of a comma-separated list, up to and including `closing`.
  template <class Item>
  void list(std::string_view closing, Item item) {
    if (accept(closing)) return;
    do item();
    while (accept(","));
    expect(closing);
  }

  int line() const { return line_; }
  int column() const { return static_cast<int>(token_ - line_start_) + 1; }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    fail("line {}, column {}: {}", line_, column(), fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  std::string_view rest() const { return text_.substr(at_); }
  std::string_view take(std::size_t count);
  std::string found();

  std::string_view text_;
  std::size_t at_ = 0;
  std::size_t token_ = 0;  ///< Where the last token that was looked at starts.
  std::size_t line_start_ = 0;
  int line_ = 1;
  std::string_view location_;  ///< The last one that was skipped, until a token is taken.
};

}  // namespace ferrule::mlir
