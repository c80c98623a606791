// An option's value as the user gave it, before its type is known.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "ferrule/options.hpp"

namespace ferrule::options {

using Json = nlohmann::ordered_json;

/// Accepts a byte order mark and comments. Throws `OptionError`.
Json parse_json(std::string_view text);
std::string text_of(const Json& value);

/// JSON, or the text of a flag or a variable, where a list is `a,b` and an object is `a=1,b=2`. Each way to read it
/// throws `OptionError` if it does not fit.
class Given {
 public:
  Given(std::string option, const Json& value) : option_(std::move(option)), value_(&value) {}
  /// Text that opens with a brace or a bracket is JSON.
  static Given text(std::string option, std::string_view text);

  const std::string& option() const { return option_; }
  const Json& json() const { return *value_; }
  /// Null, or an empty string.
  bool is_empty() const;

  std::optional<bool> as_switch() const;
  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  const std::string& string() const;
  /// The position among `choices`, in any letter case.
  std::size_t choice(const Names& choices) const;
  Names names() const;
  /// A value that is no object stands for the member `shorthand`, if there is one.
  std::vector<std::pair<std::string, Given>> members(std::string_view shorthand = "") const;
  /// Nested lists of numbers: i64 if all are integers, and otherwise f64.
  Tensor tensor() const;

  [[noreturn]] void refuse(std::string_view expectation) const;

 private:
  std::string option_;
  const Json* value_;
  std::shared_ptr<const Json> owned_;
  bool is_text_ = false;
};

}  // namespace ferrule::options
