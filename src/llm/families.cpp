#include "llm/families.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

using Row = std::pair<std::string, Json>;

Json merged(Json row, const nlohmann::ordered_json& changes) {
  for (const char* own : {"gguf", "inside"}) row.erase(own);
  for (const auto& [field, content] : changes.items()) {
    if (!content.is_object()) {
      row[field] = content;
      continue;
    }
    for (const auto& [key, value] : content.items()) {
      if (field == "is" && value != "-") row["reads"].erase(key);
      row[field][key] = value;
      if (value == "-") row[field].erase(key);
    }
  }
  return row;
}

const std::vector<Row>& table() {
  static const std::vector<Row> rows = [] {
    const auto written = nlohmann::ordered_json::parse(
#include "families.inc"
    );
    std::vector<Row> all;
    for (const auto& [name, changes] : written.items()) {
      const auto parent = std::ranges::find(all, changes.value("like", "decoder"), &Row::first);
      all.emplace_back(name, merged(parent == all.end() ? Json{{"reads", Json::object()}, {"names", Json::object()}}
                                                        : parent->second,
                                    changes));
    }
    // The first is only what the others start from.
    all.erase(all.begin());
    return all;
  }();
  return rows;
}

const Json& family_with(const std::string& name, const std::string& origin,
                        const std::function<std::string(const Row&)>& name_of) {
  std::set<std::string> names;
  for (const Row& row : table()) {
    if (name_of(row) == name && !name.empty()) return row.second;
    names.insert(name_of(row));
  }
  names.erase("");
  fail("{}: the architecture '{:.60}' is not supported. These are: {}", origin, name, fmt::join(names, ", "));
}

}  // namespace

const Json& family_of_folder(const std::string& model_type, const std::string& origin) {
  return family_with(model_type, origin, [](const Row& row) { return row.first; });
}

const Json& family_of_gguf(const std::string& architecture, const std::string& origin) {
  return family_with(architecture, origin, [](const Row& row) { return row.second.value("gguf", ""); });
}

std::optional<std::string> text_model_in(const std::string& model_type) {
  for (const auto& [name, row] : table()) {
    if (std::ranges::count(row.value("inside", Json::array()), Json(model_type)) > 0) return name;
  }
  return std::nullopt;
}

}  // namespace ferrule::llm
