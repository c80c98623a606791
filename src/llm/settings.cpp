#include "llm/settings.hpp"

#include "base/check.hpp"
#include "base/memory.hpp"

namespace ferrule::llm {
namespace {

constexpr int max_nesting = 32;

std::string shown(const Json& value) {
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_off(const Json& value) { return value.empty() || value == false || value == 0; }

}  // namespace

Json json_in(const std::filesystem::path& path) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > max_nesting) fail("{} nests more than {} deep", path.string(), max_nesting);
    return true;
  };
  try {
    return Json::parse(map_file(path).text(), limit_depth);
  } catch (const Json::exception& error) {
    fail("{} is not JSON: {}", path.string(), error.what());
  }
}

Settings Settings::part(const Json& values, std::string_view where) const {
  Settings inner(values, fmt::format("{}, in {}", origin_, where));
  inner.spell(spellings_);
  return inner;
}

const Json& Settings::operator[](const std::string& key) const {
  static const Json absent;
  read_.insert(key);
  return has(key) ? values_[prefix_ + key] : absent;
}

Int Settings::count(const std::string& key, std::optional<Int> otherwise, Int most) const {
  if (!has(key) && otherwise) return *otherwise;
  const Json& value = (*this)[key];
  const Int least = otherwise == 0 ? 0 : 1;
  if (!value.is_number_integer() || value.get<Int>() < least || value.get<Int>() > most)
    refuse(key, fmt::format("a whole number from {} to {}", least, most));
  return value;
}

double Settings::positive(const std::string& key, std::optional<double> otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  const Json& value = (*this)[key];
  if (!value.is_number() || !(value.get<double>() > 0)) refuse(key, "a positive number");
  return value;
}

std::string Settings::text(const std::string& key, const std::optional<std::string>& otherwise) const {
  if (!has(key) && otherwise) return *otherwise;
  const Json& value = (*this)[key];
  if (!value.is_string()) refuse(key, "text");
  return value;
}

bool Settings::flag(const std::string& key, bool otherwise) const {
  if (!has(key)) return otherwise;
  const Json& value = (*this)[key];
  if (!value.is_boolean()) refuse(key, "true or false");
  return value;
}

void Settings::require_if_set(const std::string& key, const Json& supported) const {
  if (is_set(key) && (*this)[key] != supported) refuse(key, supported.dump() + ", since no other value is supported");
}

void Settings::refuse_unread(const std::function<bool(const std::string& key)>& matters) const {
  for (const auto& [name, value] : values_.items()) {
    if (!name.starts_with(prefix_)) continue;
    const std::string key = name.substr(prefix_.size());
    if (read_.contains(key) || is_off(value) || (matters && !matters(key))) continue;
    fail("{}: the setting '{}', which is {:.60}, is not supported and may change the results", origin_, name,
         shown(value));
  }
}

void Settings::refuse(const std::string& key, std::string_view expectation) const {
  const std::string name = spellings_.contains(key) ? spellings_.at(key) : prefix_ + key;
  if (!has(key)) fail("{} lacks '{}'", origin_, name);
  fail("{}: '{}' is {:.60}, and must be {}", origin_, name, shown((*this)[key]), expectation);
}

}  // namespace ferrule::llm
