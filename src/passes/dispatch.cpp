#include "passes/dispatch.hpp"

#include <algorithm>

#include "ops/experts.hpp"
#include "ops/rules.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

/// The kinds that a decomposition is made of. Primitives have none.
Names parts_of(std::string_view kind) {
  if (kind == "matmul" || kind == "conv") return {"mul", "reduce"};
  if (kind == "attention") return {"matmul", "softmax"};
  if (kind == "softmax") return {"reduce", "sub", "exp", "div", "mul"};
  if (kind == "layer_norm") return {"reduce", "sub", "mul", "div", "add", "sqrt"};
  if (kind == "rms_norm") return {"reduce", "mul", "div", "add", "sqrt"};
  return {};
}

bool lists(const Names& names, std::string_view kind) { return std::ranges::count(names, kind) > 0; }

}  // namespace

Dispatcher::Dispatcher(const CompileOptions& options) : options_(options) {
  check_kinds("supported_ops", options.supported_ops());
  check_kinds("force_common_kinds", options.force_common_kinds());
  check_kinds("force_native_kinds", options.force_native_kinds());
  for (const std::string& kind : options.force_common_kinds()) {
    if (parts_of(kind).empty())
      fail<OptionError>("option 'force_common_kinds' names '{}', which is a primitive and cannot be decomposed", kind);
    if (lists(options.force_native_kinds(), kind))
      fail<OptionError>("'{}' is in both force_common_kinds and force_native_kinds", kind);
  }
}

Dispatch Dispatcher::wish_for(std::string_view kind) const {
  if (lists(options_.force_native_kinds(), kind)) return Dispatch::force_native;
  return lists(options_.force_common_kinds(), kind) ? Dispatch::force_common : options_.kernel_dispatch();
}

bool Dispatcher::keeps_native(std::string_view kind) const {
  const bool is_claimed = options_.supported_ops().empty() || lists(options_.supported_ops(), kind);
  return is_claimed && (wish_for(kind) != Dispatch::force_common || parts_of(kind).empty());
}

std::string Dispatcher::status_of(std::string_view kind, bool has_kernel) const {
  if (has_kernel && keeps_native(kind)) return "native";
  const Names parts = parts_of(kind);
  const auto is_missing = [&](const std::string& part) { return status_of(part, true) == "missing"; };
  const bool decomposes =
      !parts.empty() && wish_for(kind) != Dispatch::force_native && std::ranges::none_of(parts, is_missing);
  return decomposes ? "decomposed" : "missing";
}

void Dispatcher::count(std::string_view kind, const std::string& node, bool has_kernel) {
  const DispatchInfo fresh{std::string(kind), status_of(kind, has_kernel), 0, node};
  const auto key = [](const DispatchInfo& info) { return std::tie(info.kind, info.status); };
  auto place = std::ranges::lower_bound(summary_, key(fresh), {}, key);
  if (place == summary_.end() || key(*place) != key(fresh)) place = summary_.insert(place, fresh);
  ++place->count;
}

void Dispatcher::count(const Graph& hir) {
  const Names kinds = all_kinds();
  for (const Node& node : hir.nodes()) {
    if (node.is_static() || node.is(op::attend) || !lists(kinds, kind_of(node))) continue;
    const bool is_product = node.is(op::contract) || node.is(op::conv) || node.is(op::expert_product);
    count(kind_of(node), node.source, !is_product || node.dtype() == DType::f32 || is_half(node.dtype()));
  }
}

void Dispatcher::refuse_missing() const {
  Names lines;
  for (const auto& [kind, status, count, node] : summary_) {
    if (status != "missing") continue;
    const std::string reason =
        keeps_native(kind) ? "the device has no kernel for these types and sizes" : "it is not in supported_ops";
    const std::string remedy = parts_of(kind).empty() ? "it is a primitive"
                               : wish_for(kind) == Dispatch::force_native
                                   ? "force_native forbids decomposing it"
                                   : fmt::format("its decomposition needs {}", fmt::join(parts_of(kind), ", "));
    lines.push_back(fmt::format("  {} (first at {}): {}, and {}", kind, node, reason, remedy));
  }
  if (!lines.empty()) fail("some op kinds cannot run\n{}", fmt::join(lines, "\n"));
}

}  // namespace ferrule::passes
