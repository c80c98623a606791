#include "passes/precision.hpp"

#include <algorithm>
#include <cmath>

#include "base/spelling.hpp"
#include "ops/primitives.hpp"
#include "passes/layouts.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;
using Preset = Policy::Preset;

// Half precision ends near 65504.
constexpr double largest_narrow = 6e4;

/// Compute, reduction, elementwise and movement. Movement with no type follows its operand.
std::array<std::optional<DType>, 4> types_in(Preset preset) {
  using enum DType;
  switch (preset) {
    case Preset::always_f16: return {f16, f16, f16, f16};
    case Preset::auto_mixed: return {f16, f32, f16};
    case Preset::auto_mixed_bf16: return {bf16, f32, bf16};
    case Preset::auto_mixed_conservative: return {f16, f32, f32};
    default: return {f32, f32, f32, f32};
  }
}

Precision precision_of(DType dtype, Precision for_f32) {
  return dtype == DType::f16 ? Precision::f16 : dtype == DType::bf16 ? Precision::bf16 : for_f32;
}

/// Or one step of it, as `grow_concats` leaves it.
bool is_concat(const Node& node) { return node.is(op::concat) || node.find<Int>("is_concat"); }

/// What a value is made from, as far as that bears on whether it survives half precision.
struct Makeup {
  bool may_be_huge = false;    ///< A masking constant, such as f32's lowest value, may have flowed into it.
  bool is_activation = false;  ///< It comes from float inputs or weights, and not only from positions.
  bool is_statistic = false;   ///< It is still the small result of a reduction, such as a variance.
};

Makeup makeup_of(const Node& node, const std::vector<Makeup>& before) {
  const auto number = uniform_value(&node);
  const auto any = [&](bool Makeup::* fact) {
    return std::ranges::any_of(node.inputs, [&](Value input) { return before[input->id].*fact; });
  };
  const auto is_statistic = [&](Value input) { return !input->uses_inputs || before[input->id].is_statistic; };
  const bool passes_on = node.is(op::map) || node.is(op::view) || node.is(op::gather) || is_concat(node);
  const bool stays_small = node.is(op::map) || (node.is(op::view) && sym::estimate(node.elements()) <=
                                                                         sym::estimate(node.input(0)->elements()));
  return {(number && std::abs(number->real) > largest_narrow) || (passes_on && any(&Makeup::may_be_huge)),
          is_float(node.dtype()) &&
              (node.op->is_external || node.is(op::gather) || is_product(node) || any(&Makeup::is_activation)),
          (node.is(op::reduce) && !node.find<Int>("is_product")) || weighing_of(node) == Weighing::statistics ||
              (stays_small && any(&Makeup::is_statistic) && std::ranges::all_of(node.inputs, is_statistic))};
}

}  // namespace

StoragePolicy::StoragePolicy(const CompileOptions& options)
    : policy_(options.policy()),
      quantizes_(!options.scaled_quant().format.empty() || !options.scaled_quant().lhs_format.empty()),
      for_f32_(options.precision() == Precision::tf32 ? Precision::tf32 : Precision::f32) {
  const Preset implied = options.precision() == Precision::f16    ? Preset::auto_mixed
                         : options.precision() == Precision::bf16 ? Preset::auto_mixed_bf16
                                                                  : Preset::always_f32;
  const auto preset = types_in(policy_.preset == Preset::none ? implied : policy_.preset);
  for (int i = 0;
       std::optional<DType> * type : {&policy_.compute, &policy_.reduction, &policy_.elementwise, &policy_.movement}) {
    if (!*type) *type = preset.at(i);
    ++i;
  }
  for (const auto& [kind, dtype] : policy_.ops) check_kinds("policy.ops", {kind});
}

void StoragePolicy::check_nodes(const Origins& origins) const {
  const Names names = policy_.nodes.empty() ? Names{} : origins.names();
  for (const auto& [name, dtype] : policy_.nodes) {
    if (std::ranges::count(names, name) > 0) continue;
    fail<OptionError>("option 'policy.nodes' names '{}', which the model lacks. {}", name,
                      suggestion(name, names, "nodes"));
  }
}

Precision StoragePolicy::shared_precision() const {
  return policy_.ops.empty() && policy_.nodes.empty() ? precision_of(*policy_.compute, for_f32_) : for_f32_;
}

bool StoragePolicy::stores_in(DType dtype) const {
  std::set<std::optional<DType>> used{policy_.compute, policy_.reduction, policy_.elementwise, policy_.movement};
  for (const auto& [name, each] : policy_.ops) used.insert(each);
  for (const auto& [name, each] : policy_.nodes) used.insert(each);
  return used.contains(dtype);
}

Precision StoragePolicy::coarsest_precision() const {
  if (stores_in(DType::bf16)) return Precision::bf16;
  return stores_in(DType::f16) ? Precision::f16 : for_f32_;
}

std::optional<DType> StoragePolicy::chosen_for(const Node& node, std::string_view kind, OpClass op_class) const {
  if (names_node(node)) return policy_.nodes.at(node.source);
  if (const auto found = policy_.ops.find(std::string(kind)); found != policy_.ops.end()) return found->second;
  return std::array{policy_.movement, policy_.elementwise, policy_.reduction, policy_.compute}.at(
      static_cast<std::size_t>(op_class));
}

DType StoragePolicy::type_of(const Node& product, std::string_view kind) const {
  return product.dtype() == DType::f32 ? *chosen_for(product, kind, OpClass::compute) : product.dtype();
}

std::vector<DType> StoragePolicy::storage_types(const Graph& graph, const Origins& origins) const {
  std::vector<DType> types;
  std::vector<Makeup> makeups;
  for (const Node& node : graph.nodes()) {
    const Makeup& makeup = makeups.emplace_back(makeup_of(node, makeups));
    types.push_back(node.dtype());
    // A scatter accumulates in its buffer.
    if (node.dtype() != DType::f32 || node.inputs.empty() || !node.uses_inputs ||
        (node.is(op::scatter) && !is_concat(node)))
      continue;
    if (makeup.may_be_huge || node.find<Int>("stays_wide") || !makeup.is_activation) continue;
    // The gradient of attention subtracts these from logits that are not rounded.
    if (weighing_of(node) == Weighing::statistics) continue;
    // Sums of codes are far larger than the result that they stand for, and scales far smaller.
    const bool multiplies_bytes = node.is(op::contract) && node.input(0)->dtype() != DType::f32;
    if (multiplies_bytes || (quantizes_ && origins.class_of(node) == OpClass::compute)) continue;
    const OpClass op_class = makeup.is_statistic ? OpClass::reduction : origins.class_of(node);
    // One piece from a pool, which counts as a statistic, does not keep all the others wide.
    const auto is_narrow = [&](Value operand) { return is_half(types[operand->id]); };
    const auto piece = node.is(op::concat) ? std::ranges::find_if(node.inputs, is_narrow) : node.inputs.end();
    const Value operand = piece == node.inputs.end() ? node.input(0) : *piece;
    // The operand need not be a float: it may be a condition, an index or a loop.
    const DType followed = is_narrow(operand) ? types[operand->id] : DType::f32;
    types.back() = chosen_for(node, origins.kind_of(node), op_class)
                       .value_or(node.is(op::scatter) ? *policy_.elementwise : followed);
  }
  return types;
}

}  // namespace ferrule::passes
