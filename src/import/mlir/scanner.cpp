#include "import/mlir/scanner.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace ferrule::mlir {
namespace {

bool is_letter(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '$' || c == '.'; }

}  // namespace

std::string_view Scanner::take(std::size_t count) {
  const std::string_view taken = rest().substr(0, count);
  location_ = {};
  for (const char c : taken) {
    ++at_;
    if (c != '\n') continue;
    ++line_;
    line_start_ = token_ = at_;
  }
  return taken;
}

char Scanner::peek() {
  std::string_view location = location_;
  while (at_ < text_.size()) {
    if (std::isspace(static_cast<unsigned char>(text_[at_])) != 0) {
      take(1);
    } else if (rest().starts_with("//")) {
      take(rest().find('\n'));
    } else if (rest().starts_with("loc(")) {
      take(3);
      const std::size_t start = at_;
      skip_group();
      location = text_.substr(start + 1, at_ - start - 2);
    } else {
      break;
    }
  }
  token_ = at_;
  location_ = location;
  return at_ < text_.size() ? text_[at_] : '\0';
}

bool Scanner::accept(std::string_view token) {
  peek();
  const bool runs_on = rest().size() > token.size() && is_letter(token.back()) && is_letter(rest()[token.size()]);
  if (!rest().starts_with(token) || runs_on) return false;
  take(token.size());
  return true;
}

std::string Scanner::found() {
  if (peek() == '\0') return "the end of the text";
  return fmt::format("'{}'", rest().substr(0, std::min<std::size_t>(rest().find_first_of(" \r\n"), 24)));
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) refuse("expected '{}', and found {}", token, found());
}

std::string_view Scanner::word() {
  const std::size_t sigil = std::string_view("%@^#!").find(peek()) == std::string_view::npos ? 0 : 1;
  const auto length =
      static_cast<std::size_t>(std::ranges::find_if_not(rest().substr(sigil), is_letter) - rest().begin());
  if (length == sigil) refuse("expected a name, and found {}", found());
  return take(length);
}

std::string_view Scanner::number() {
  peek();
  const std::size_t length = std::min(rest().find_first_not_of("+-.0123456789abcdefxABCDEF"), rest().size());
  if (length == 0) refuse("expected a number, and found {}", found());
  return take(length);
}

std::string Scanner::string() {
  if (at_ == text_.size() || text_[at_] != '"') peek();
  if (take(1) != "\"") refuse("expected a string");
  std::string text;
  while (true) {
    const auto is_special = [](char c) { return c == '"' || c == '\\' || c == '\n'; };
    const auto end = static_cast<std::size_t>(std::ranges::find_if(rest(), is_special) - rest().begin());
    if (end == rest().size() || rest()[end] == '\n') refuse("a string is not closed");
    text += take(end);
    if (take(1) == "\"") return text;
    const std::string_view digits = rest().substr(0, 2);
    unsigned char code = 0;
    if (digits.size() == 2 && std::from_chars(digits.begin(), digits.end(), code, 16).ptr == digits.end()) {
      text += static_cast<char>(code);
      take(2);
    } else {
      const std::string_view escaped = take(1);
      text += escaped == "n" ? "\n" : escaped == "t" ? "\t" : escaped;
    }
  }
}

std::optional<std::string_view> Scanner::dimension() {
  peek();
  const std::size_t length = rest().find_first_not_of("0123456789?*");
  if (length == 0 || length == std::string_view::npos || rest()[length] != 'x') return std::nullopt;
  return take(length + 1).substr(0, length);
}

void Scanner::skip_group() {
  std::size_t depth = 0;
  do {
    if (at_ == text_.size()) refuse("a bracket is not closed");
    if (text_[at_] == '"') {
      string();
      continue;
    }
    const std::string_view next = take(rest().starts_with("->") ? 2 : 1);
    if (std::string_view("([{<").find(next) != std::string_view::npos) ++depth;
    if (next.size() == 1 && std::string_view(")]}>").find(next) != std::string_view::npos) --depth;
  } while (depth > 0);
}

void Scanner::skip_line() {
  while (at_ < text_.size() && text_[at_] != '\n') {
    if (text_[at_] == '"') {
      string();
    } else if (std::string_view("([{<").find(text_[at_]) != std::string_view::npos) {
      skip_group();
    } else {
      take(1);
    }
  }
}

std::string_view Scanner::location() {
  peek();
  return location_;
}

}  // namespace ferrule::mlir
