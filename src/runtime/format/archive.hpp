// Records with tagged fields, as bytes.
//
// A field is its tag, its length and its value. A reader skips the fields that it does not know, and leaves those that
// it does not find as they were. So adding a field needs no new version, if its default means what older files meant.
// Integers are LEB128 with the sign in the lowest bit, and a list starts with its length. Strings and expressions stand
// once, in two tables before the outermost record, and are numbers elsewhere.
#pragma once

#include <unordered_map>
#include <variant>

#include "sym/expr.hpp"

namespace ferrule::runtime {

/// Each of these takes its value from the front of `bytes`. They throw `ArtifactError` if those end early.
Int take_integer(std::string_view& bytes);
std::string_view take_bytes(std::string_view& bytes, Int count);

class Archive;
template <class Record>
void transfer_record(Archive& archive, Record& record);

/// Writes or reads, so that one function `fields(Archive&, Record&)` serves both directions.
class Archive {
 public:
  /// For writing.
  Archive() = default;
  /// For reading.
  explicit Archive(std::string_view bytes);

  bool is_reading() const { return is_reading_; }
  /// All that has been written.
  std::string bytes() const;

  /// A record's fields, whose tags count from 1. So a new one goes last, and none may ever move or go.
  template <class... Values>
  void fields(Values&... values) {
    int tag = 0;
    (field(++tag, values), ...);
  }

  /// One field. A record's tags must rise. Gives whether it was there.
  template <class T>
  bool field(int tag, T& value) {
    if (!open(tag)) return false;
    transfer(value);
    close();
    return true;
  }
  template <class T>
  bool field(int tag, std::optional<T>& value) {
    if (is_reading_ ? !has(tag) : !value) return false;
    return field(tag, is_reading_ ? value.emplace() : *value);
  }

 private:
  /// Skips fields with lower tags.
  bool has(int tag);
  bool open(int tag);
  void close();

  void transfer(Int& number);
  void transfer(std::string& text);
  void transfer(Expr& e);
  /// Of a list.
  std::size_t transfer_length(std::size_t length);

  template <class T>
  static constexpr bool is_number = std::is_integral_v<T> || std::is_enum_v<T>;

  template <class T>
  void transfer(T& value) {
    if constexpr (is_number<T>) {
      auto number = static_cast<Int>(value);
      transfer(number);
      if (is_reading_) value = static_cast<T>(number);
    } else {
      transfer_record(*this, value);
    }
  }

  template <class T>
  void transfer(std::vector<T>& list) {
    list.resize(transfer_length(list.size()));
    for (T& item : list) {
      if constexpr (is_number<T> || std::is_same_v<T, std::string> || std::is_same_v<T, Expr>) {
        transfer(item);
      } else {
        field(1, item);
      }
    }
  }

  /// A record with one field, whose tag says which alternative it is.
  template <class... Alternatives>
  void transfer(std::variant<Alternatives...>& choice) {
    int tag = 0;
    const auto try_next = [&]<class T>() {
      ++tag;
      if (is_reading_ && has(tag)) choice.template emplace<T>();
      return std::holds_alternative<T>(choice) && field(tag, std::get<T>(choice));
    };
    if (!(try_next.template operator()<Alternatives>() || ...)) refuse_unknown_kind();
  }
  [[noreturn]] static void refuse_unknown_kind();

  Int number_of(const std::string& text);
  Int number_of(const Expr& e);
  void read_expression();

  bool is_reading_ = false;
  // For writing.
  std::string written_;
  std::vector<std::size_t> open_fields_;  ///< Where their values start.
  std::string string_table_;
  std::string expression_table_;
  std::unordered_map<std::string, Int> string_numbers_;
  std::unordered_map<const void*, Int> expression_numbers_;
  // For reading.
  std::string_view rest_;                ///< Of the innermost open field.
  std::vector<std::string_view> after_;  ///< What follows each open field.
  std::vector<std::string_view> strings_;
  Exprs expressions_;  ///< For writing too, where it keeps their addresses from being used again.
};

/// Outside the class, whose own `fields` would hide those of the records.
template <class Record>
void transfer_record(Archive& archive, Record& record) {
  if constexpr (requires { record.fields(archive); }) {
    record.fields(archive);
  } else {
    fields(archive, record);
  }
}

}  // namespace ferrule::runtime
