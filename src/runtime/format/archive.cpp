#include "runtime/format/archive.hpp"

#include "base/check.hpp"
#include "sym/atoms.hpp"

namespace ferrule::runtime {
namespace {

constexpr int digit_bits = 7;
constexpr unsigned more_digits = 1 << digit_bits;

std::string integer_bytes(Int number) {
  auto bits = static_cast<std::uint64_t>(number) << 1 ^ static_cast<std::uint64_t>(number >> 63);
  std::string bytes;
  for (; bits >= more_digits; bits >>= digit_bits) bytes += static_cast<char>(bits | more_digits);
  return bytes + static_cast<char>(bits);
}

}  // namespace

std::string_view take_bytes(std::string_view& bytes, Int count) {
  if (count < 0 || count > std::ssize(bytes)) fail<ArtifactError>("it is damaged: its plan ends early");
  return std::exchange(bytes, bytes.substr(count)).substr(0, count);
}

Int take_integer(std::string_view& bytes) {
  std::uint64_t bits = 0;
  for (unsigned shift = 0, digit = more_digits; digit >= more_digits && shift < 64; shift += digit_bits) {
    digit = static_cast<unsigned char>(take_bytes(bytes, 1).front());
    bits |= static_cast<std::uint64_t>(digit % more_digits) << shift;
  }
  return static_cast<Int>(bits >> 1 ^ -(bits & 1));
}

Archive::Archive(std::string_view bytes) : is_reading_(true), rest_(bytes) {
  for (Int left = take_integer(rest_); left > 0; --left) strings_.push_back(take_bytes(rest_, take_integer(rest_)));
  for (Int left = take_integer(rest_); left > 0; --left) read_expression();
}

std::string Archive::bytes() const {
  return integer_bytes(std::ssize(string_numbers_)) + string_table_ + integer_bytes(std::ssize(expressions_)) +
         expression_table_ + written_;
}

bool Archive::has(int tag) {
  while (!rest_.empty()) {
    std::string_view ahead = rest_;
    const Int found = take_integer(ahead);
    if (found >= tag) return found == tag;
    take_bytes(ahead, take_integer(ahead));
    rest_ = ahead;
  }
  return false;
}

bool Archive::open(int tag) {
  if (!is_reading_) {
    written_ += integer_bytes(tag);
    open_fields_.push_back(written_.size());
    return true;
  }
  if (!has(tag)) return false;
  take_integer(rest_);
  const std::string_view value = take_bytes(rest_, take_integer(rest_));
  after_.push_back(std::exchange(rest_, value));
  return true;
}

void Archive::close() {
  if (is_reading_) {
    rest_ = after_.back();
    after_.pop_back();
    return;
  }
  const std::size_t start = open_fields_.back();
  written_.insert(start, integer_bytes(static_cast<Int>(written_.size() - start)));
  open_fields_.pop_back();
}

void Archive::transfer(Int& number) {
  if (is_reading_) {
    number = take_integer(rest_);
  } else {
    written_ += integer_bytes(number);
  }
}

void Archive::transfer(std::string& text) {
  Int number = is_reading_ ? 0 : number_of(text);
  transfer(number);
  if (is_reading_) text = strings_.at(number);
}

void Archive::transfer(Expr& e) {
  Int number = is_reading_ ? 0 : number_of(e);
  transfer(number);
  if (is_reading_) e = expressions_.at(number);
}

std::size_t Archive::transfer_length(std::size_t length) {
  auto number = static_cast<Int>(length);
  transfer(number);
  // Each item takes a byte or more.
  if (std::string_view items = rest_; is_reading_) take_bytes(items, number);
  return number;
}

void Archive::refuse_unknown_kind() {
  fail<ArtifactError>("it has a kind of step that this Ferrule lacks. Upgrade Ferrule");
}

Int Archive::number_of(const std::string& text) {
  const auto [entry, is_new] = string_numbers_.try_emplace(text, string_numbers_.size());
  if (is_new) string_table_ += integer_bytes(std::ssize(text)) + text;
  return entry->second;
}

// An expression is a list of terms, a term its coefficient and a list of atoms, and an atom its kind, number, name and
// operands. Those are earlier entries of the table.
Int Archive::number_of(const Expr& e) {
  if (const auto found = expression_numbers_.find(e.identity()); found != expression_numbers_.end())
    return found->second;
  Ints words{std::ssize(e.terms())};
  for (const auto& [coefficient, factors] : e.terms()) {
    words.insert(words.end(), {coefficient, std::ssize(factors)});
    for (const sym::Atom* atom : factors) {
      words.insert(words.end(),
                   {static_cast<Int>(atom->kind), atom->number, number_of(atom->name), std::ssize(atom->operands)});
      for (const Expr& operand : atom->operands) words.push_back(number_of(operand));
    }
  }
  for (const Int word : words) expression_table_ += integer_bytes(word);
  expressions_.push_back(e);
  return expression_numbers_[e.identity()] = std::ssize(expressions_) - 1;
}

void Archive::read_expression() {
  std::vector<sym::Term> terms(transfer_length(0));
  for (auto& [coefficient, factors] : terms) {
    transfer(coefficient);
    for (std::size_t left = transfer_length(0); left > 0; --left) {
      sym::Atom atom{};
      transfer(atom.kind);
      transfer(atom.number);
      transfer(atom.name);
      transfer(atom.operands);
      factors.emplace_back(sym::make_atom(std::move(atom)).atom());
    }
  }
  expressions_.push_back(Expr::sum_of(std::move(terms)));
}

}  // namespace ferrule::runtime
