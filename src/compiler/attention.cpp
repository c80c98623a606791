#include "compiler/attention.hpp"

#include <algorithm>

#include "compiler/reports.hpp"
#include "passes/passes.hpp"

namespace ferrule::compiler {
namespace {

bool stays_fused(const ir::Node& attend, const Context& context) {
  const DType type = context.traits.type_of(attend, true);
  const ir::Values scores = passes::scores_under(attend.input(0));
  const bool is_plain = weighing_of(attend) == ir::Weighing::softmax;
  const auto& fuses_gradient = context.traits.fuses_attention_gradient;
  const bool has_form = is_plain ? scores.size() == 1 : scores.size() <= 2 && fuses_gradient;
  return has_form && context.settings.option_against_attention().empty() &&
         std::ranges::all_of(scores, [&](ir::Value product) {
           const auto key_width = product->input(0)->extent(-1).constant();
           const auto value_width =
               weighing_of(attend) == ir::Weighing::statistics ? key_width : attend.extent(-1).constant();
           return key_width && value_width && !product->is_static() && context.traits.type_of(*product, true) == type &&
                  context.traits.fuses_attention(type, *key_width, *value_width) &&
                  (is_plain ||
                   fuses_gradient(context.traits.activation_storage(type), std::max(*key_width, *value_width)));
         });
}

}  // namespace

ir::Graph expand_unsupported_attention(const ir::Graph& graph, const Context& context) {
  return passes::expand_attention(graph, [&](const ir::Node& attend) { return stays_fused(attend, context); });
}

ir::Graph fuse_attention(const ir::Graph& graph, const Context& context) {
  const std::string_view option = context.settings.option_against_attention();
  ir::Graph fused = option.empty() ? passes::recognize_attention(graph, context.traits) : graph;
  const ir::Graph wished =
      passes::recognize_attention(fused, {.fuses_attention = [](DType, Int, Int) { return true; }});
  std::multiset<std::string> native;
  for (const ir::Node& node : fused.nodes()) {
    if (node.is(ir::op::attend)) native.insert(node.source);
  }
  for (const ir::Node& node : wished.nodes()) {
    if (!node.is(ir::op::attend)) continue;
    const bool is_native = !native.extract(node.source).empty();
    context.settings.dispatcher.count("attention", node.source, is_native);
    if (is_native) continue;
    context.missed.push_back(
        option.empty() ? MissedFusion{node.source, "the device fuses no attention of this type and head width",
                                      "on a GPU, use a fixed head width of at most 256, and no f64"}
                       : MissedFusion{node.source, "fused attention is off", fmt::format("see {}", option)});
    if (context.options.block_specialization() == BlockSpecialization::fused_transformer_layer) {
      fail("block_specialization is fused_transformer_layer: {}", describe(std::vector{context.missed.back()}));
    }
  }
  return fused;
}

}  // namespace ferrule::compiler
