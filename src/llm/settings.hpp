// Checked access to the settings in a model's file. It records which were read, so that the others can be refused.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "base/number.hpp"

namespace ferrule::llm {

using Json = nlohmann::json;

/// Throws `ModelError`.
Json json_in(const std::filesystem::path& path);

class Settings {
 public:
  /// Sees the keys of `values` that start with `prefix`, and names them without it. `values` must outlive it.
  Settings(const Json& values, std::string origin, std::string prefix = "")
      : values_(values), origin_(std::move(origin)), prefix_(std::move(prefix)) {}

  /// Other settings from the same file. `where` says which.
  Settings part(const Json& values, std::string_view where) const;
  /// For settings that have been translated: errors give each key as the file spells it.
  void spell(std::map<std::string, std::string> spellings) { spellings_ = std::move(spellings); }

  /// Null if absent.
  const Json& operator[](const std::string& key) const;
  /// Whether it is there, and not null.
  bool is_set(const std::string& key) const { return !(*this)[key].is_null(); }

  // The default is for a key that is absent, and with none the key is required. A null is refused, since what it means
  // differs from key to key.
  Int count(const std::string& key, std::optional<Int> otherwise = std::nullopt, Int most = Int{1} << 24) const;
  double positive(const std::string& key, std::optional<double> otherwise = std::nullopt) const;
  std::string text(const std::string& key, const std::optional<std::string>& otherwise = std::nullopt) const;
  bool flag(const std::string& key, bool otherwise) const;
  /// What one of some words stands for. The first is the default.
  template <class T>
  T choice(const std::string& key, std::initializer_list<std::pair<const char*, T>> meanings) const {
    std::string known;
    for (const auto& [word, meaning] : meanings) {
      if (!has(key) || (*this)[key] == word) return meaning;
      known += (known.empty() ? "one of " : ", ") + std::string(word);
    }
    refuse(key, known);
  }

  /// For a setting of which only one value is supported.
  void require_if_set(const std::string& key, const Json& supported) const;
  /// Accepts settings that cannot change a result.
  void ignore(std::initializer_list<std::string> keys) const { read_.insert(keys.begin(), keys.end()); }
  /// Refuses a setting that nothing has read, unless it is off (null, false, 0 or empty) or `matters` says no.
  void refuse_unread(const std::function<bool(const std::string& key)>& matters = {}) const;
  [[noreturn]] void refuse(const std::string& key, std::string_view expectation) const;
  bool has(const std::string& key) const { return values_.contains(prefix_ + key); }

 private:
  const Json& values_;
  std::string origin_;
  std::string prefix_;
  std::map<std::string, std::string> spellings_;
  mutable std::set<std::string, std::less<>> read_;
};

}  // namespace ferrule::llm
