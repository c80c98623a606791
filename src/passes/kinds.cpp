#include "passes/kinds.hpp"

#include <algorithm>

#include "base/spelling.hpp"
#include "ops/blocks.hpp"
#include "ops/experts.hpp"
#include "ops/rules.hpp"
#include "passes/layouts.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

bool is_attention(const Node& node) { return node.is(op::scores) || node.is(op::attend); }
bool is_row_op(const Node& node) { return node.is(op::softmax) || node.is(op::layer_norm) || node.is(op::rms_norm); }

OpClass own_class(const Node& node) {
  if (is_product(node) || is_attention(node) || node.is(op::conv)) return OpClass::compute;
  if (is_row_op(node) || node.is(op::reduce) || node.is(op::cumulative)) return OpClass::reduction;
  return node.is(op::map) ? OpClass::elementwise : OpClass::movement;
}

}  // namespace

std::string_view kind_of(const Node& node) {
  if (node.is(op::map)) return info_of(node.get<Scalar>("op")).name;
  if (node.is(op::contract) || node.is(op::linear) || node.is(op::expert_product)) return "matmul";
  return node.is(op::attend) ? "attention" : node.op->name;
}

Names all_kinds() {
  Names kinds{"matmul", "conv",       "attention", "softmax", "layer_norm", "rms_norm",
              "reduce", "cumulative", "concat",    "gather",  "scatter"};
  for (int op = 0; op <= static_cast<int>(Scalar::select); ++op)
    kinds.emplace_back(info_of(static_cast<Scalar>(op)).name);
  return kinds;
}

void check_kinds(std::string_view option, const Names& kinds) {
  const Names known = all_kinds();
  for (const std::string& kind : kinds) {
    if (std::ranges::count(known, kind) > 0) continue;
    fail<OptionError>("option '{}' names the unknown op kind '{}'. {}", option, kind, suggestion(kind, known, "kinds"));
  }
}

void Origins::add(const Graph& hir) {
  for (const Node& node : hir.nodes()) {
    for (const auto& [name, value] : node.attributes) {
      if (const auto* inner = std::get_if<Subgraph>(&value)) add(**inner);
    }
    if (node.source.empty()) continue;
    Origin& origin = origins_[node.source];
    origin.op_class = std::max(origin.op_class, own_class(node));
    if (is_row_op(node) || node.is(op::conv)) origin.named_op = node.op->name;
    origin.is_attention_gradient |= weighing_of(node) != Weighing::softmax;
    if (is_map(&node, Scalar::cast) && is_half(node.dtype()) && node.input(0)->dtype() == DType::f32)
      origin.half_result = node.dtype();
  }
}

std::string_view Origins::kind_of(const Node& node) const {
  if (is_attention(node)) return "attention";
  const auto found = origins_.find(node.source);
  const std::string_view named = found == origins_.end() ? "" : found->second.named_op;
  return named.empty() || (is_product(node) && named != "conv") ? passes::kind_of(node) : named;
}

OpClass Origins::class_of(const Node& node) const {
  const auto found = origins_.find(node.source);
  return found == origins_.end() ? own_class(node) : std::max(own_class(node), found->second.op_class);
}

std::optional<DType> Origins::half_result_of(const Node& node) const {
  const auto found = origins_.find(node.source);
  return found == origins_.end() ? std::nullopt : found->second.half_result;
}

bool Origins::is_attention_gradient(const Node& node) const {
  const auto found = origins_.find(node.source);
  return found != origins_.end() && found->second.is_attention_gradient;
}

Names Origins::names() const {
  Names names;
  for (const auto& [name, origin] : origins_) names.push_back(name);
  return names;
}

}  // namespace ferrule::passes
