#include "partition.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace ferrule::ort {
namespace {

bool can_cross(const OrtValueInfo* value) {
  const auto type = type_of(value);
  return type && shared_type(type->element);
}

/// Whether these nodes import as a model of their own.
bool imports(const OrtGraph* graph, const Nodes& nodes, Values outputs, const CompileOptions& options) {
  std::erase(outputs, nullptr);
  std::set<std::string> known;
  Values inputs;
  for (const OrtNode* node : nodes) {
    for (const OrtValueInfo* operand : operands_of(node)) {
      if (!is_constant(operand) && known.insert(name_of(operand)).second) inputs.push_back(operand);
    }
    for (const OrtValueInfo* result : outputs_of(node)) known.insert(name_of(result));
  }
  if (!std::ranges::all_of(inputs, can_cross) || !std::ranges::all_of(outputs, can_cross)) return false;
  const std::string model = model_of(graph, nodes, inputs, outputs);
  try {
    manifest_of(std::as_bytes(std::span(model)), options);
    return true;
  } catch (const ModelError&) {
    return false;
  }
}

}  // namespace

std::optional<DType> shared_type(abi::ElementType type) {
  using enum DType;
  constexpr std::optional<DType> none;
  constexpr std::array<std::optional<DType>, 21> types{none, f32,  u8,      i8,     u16,        i16,    i32,
                                                       i64,  none, boolean, f16,    f64,        u32,    u64,
                                                       none, none, bf16,    f8e4m3, f8e4m3fnuz, f8e5m2, f8e5m2fnuz};
  return static_cast<std::size_t>(type) < types.size() ? types.at(static_cast<std::size_t>(type)) : none;
}

std::vector<Nodes> claimed_groups(const OrtGraph* graph, const CompileOptions& options) {
  const Nodes nodes = nodes_of(graph);
  // Options that name a symbol or a weight of the model would fail on a part of it.
  const CompileOptions plain = CompileOptions().scan_unroll_max_length(options.scan_unroll_max_length());
  if (nodes.empty()) return {};
  if (imports(graph, nodes, outputs_of(graph), plain)) return {nodes};

  // A node's level counts how often a path to it passes between the two providers. So no path leaves a level and
  // returns.
  std::map<std::string, int> levels;
  std::map<int, Nodes> claimed;
  for (const OrtNode* node : nodes) {
    int level = 0;
    for (const OrtValueInfo* operand : operands_of(node)) level = std::max(level, levels[name_of(operand)]);
    const bool is_ours = imports(graph, {node}, outputs_of(node), plain);
    if (is_ours != (level % 2 == 0)) ++level;
    if (is_ours) claimed[level].push_back(node);
    for (const OrtValueInfo* result : outputs_of(node)) levels[name_of(result)] = level;
  }
  std::vector<Nodes> groups;
  for (auto& [level, group] : claimed) groups.push_back(std::move(group));
  return groups;
}

}  // namespace ferrule::ort
