#include "options/given.hpp"

#include <algorithm>
#include <charconv>

#include "base/check.hpp"
#include "base/number.hpp"
#include "base/spelling.hpp"

namespace ferrule::options {
namespace {

// Room for a tensor of any rank inside an option. Copying JSON recurses.
constexpr int max_depth = 40;
constexpr std::size_t max_quoted_letters = 200;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

Names split_at_commas(std::string_view text) {
  Names items;
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(item.size() + 1, text.size()));
    if (!trimmed(item).empty()) items.emplace_back(trimmed(item));
  }
  return items;
}

bool flatten(const Json& value, std::span<const Int> shape, std::vector<const Json*>& elements) {
  if (shape.empty()) {
    elements.push_back(&value);
    return value.is_number();
  }
  return value.is_array() && std::ssize(value) == shape.front() &&
         std::all_of(value.begin(), value.end(),
                     [&](const Json& item) { return flatten(item, shape.subspan(1), elements); });
}

}  // namespace

Json parse_json(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail<OptionError>("the options are saved as UTF-16; save them as UTF-8");
  }
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > max_depth) fail<OptionError>("the options are nested more than {} deep", max_depth);
    return true;
  };
  try {
    return Json::parse(text, limit_depth, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // It opens with the library's "[json.exception.N] ".
    fail<OptionError>("the options are not valid JSON: {}", reason.substr(reason.find(' ') + 1));
  }
}

std::string text_of(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Given Given::text(std::string option, std::string_view text) {
  const bool is_json = text.starts_with('{') || text.starts_with('[');
  const auto value = std::make_shared<const Json>(is_json ? parse_json(text) : Json(text));
  Given given(std::move(option), *value);
  given.owned_ = value;
  given.is_text_ = !is_json;
  return given;
}

bool Given::is_empty() const { return json().is_null() || (json().is_string() && string().empty()); }

std::optional<bool> Given::as_switch() const {
  if (json().is_boolean()) return json().get<bool>();
  if (!json().is_string()) return std::nullopt;
  const std::string word = lower_case(trimmed(string()));
  if (word == "true" || word == "on" || word == "yes" || (is_text_ && word == "1")) return true;
  if (word == "false" || word == "off" || word == "no" || (is_text_ && word == "0")) return false;
  return std::nullopt;
}

std::int64_t Given::integer(std::int64_t least, std::int64_t most) const {
  // A JSON string keeps its quotes here, and so is refused.
  const std::string digits = is_text_ ? std::string(trimmed(string())) : text_of(json());
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) refuse("an integer");
  if (error != std::errc() || value < least || value > most)
    refuse(fmt::format("an integer from {} to {}", least, most));
  return value;
}

const std::string& Given::string() const {
  if (!json().is_string()) refuse("a string");
  return json().get_ref<const std::string&>();
}

std::size_t Given::choice(const Names& choices) const {
  if (!json().is_string()) refuse(fmt::format("one of {}", fmt::join(choices, ", ")));
  std::string word = lower_case(trimmed(string()));
  std::ranges::replace(word, '-', '_');
  const auto found = std::ranges::find(choices, word);
  if (found != choices.end()) return found - choices.begin();
  fail<OptionError>("option '{}' cannot be {}. {}", option_, text_of(json()), suggestion(word, choices, "values"));
}

Names Given::names() const {
  if (is_empty()) return {};
  if (json().is_string()) return split_at_commas(string());
  if (!json().is_array() || !std::all_of(json().begin(), json().end(), std::mem_fn(&Json::is_string))) {
    refuse("a list of names");
  }
  return json().get<Names>();
}

std::vector<std::pair<std::string, Given>> Given::members(std::string_view shorthand) const {
  std::vector<std::pair<std::string, Given>> members;
  if (is_empty()) return members;
  if (json().is_object()) {
    for (const auto& member : json().items()) {
      members.emplace_back(member.key(), Given(option_ + "." + member.key(), member.value()));
    }
    return members;
  }
  if (!json().is_string()) refuse("an object");
  for (const std::string_view item : split_at_commas(string())) {
    const std::size_t equals = item.rfind('=');
    if (equals == std::string_view::npos && shorthand.empty()) refuse("an object, or text such as a=1,b=2");
    const std::string name(equals == std::string_view::npos ? shorthand : trimmed(item.substr(0, equals)));
    members.emplace_back(name, text(option_ + "." + name, item.substr(equals + 1)));
  }
  return members;
}

Tensor Given::tensor() const {
  Ints shape;
  for (const Json* level = value_; level->is_array(); level = &level->front()) {
    shape.push_back(std::ssize(*level));
    if (level->empty()) break;
  }
  std::vector<const Json*> elements;
  if (!flatten(json(), shape, elements)) refuse("numbers, in nested lists of even length");
  const Tensor tensor(std::ranges::any_of(elements, &Json::is_number_float) ? DType::f64 : DType::i64, shape);
  for (Int i = 0; const Json* number : elements) {
    store_element(tensor.dtype(), tensor.data(), i++,
                  {number->get<double>(), number->is_number_float() ? 0 : number->get<Int>()});
  }
  return tensor;
}

void Given::refuse(std::string_view expectation) const {
  fail<OptionError>("option '{}' takes {}, not {}", option_, expectation,
                    text_of(json()).substr(0, max_quoted_letters));
}

}  // namespace ferrule::options
