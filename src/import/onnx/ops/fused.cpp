// What ONNX Runtime's optimizers fuse, and their other layouts. Each is taken apart, since the compiler fuses by
// itself.
#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// The activation that the node names, if it names one. Parameters that are left out have their defaults.
Value activated(Call& call, Value x, const std::vector<double>& parameters) {
  Builder& b = call.b;
  const Text name = call.text("activation", "");
  if (name.empty()) return x;
  if (name == "Clip") {
    if (parameters.size() != 2) fail("Clip needs 2 parameters, not {}", parameters.size());
    return clamp(b, x, parameters[0], parameters[1]);
  }
  std::span first(parameters);
  std::span second = first.subspan(std::min<std::size_t>(parameters.size(), 1));
  return cast(b, activation_named(name, first, second)(b, widened(b, x)), x->dtype());
}

Item fused_convolution(Call& call) {
  const Value sum = plus(call.b, convert_as(call, "Conv").value, call.optional(3));
  return activated(call, sum, call.reals("activation_params", std::vector<double>{}));
}

Item fused_gemm(Call& call) {
  const Text second = call.has_attribute("activation_gamma") ? "activation_gamma" : "activation_beta";
  std::vector<double> parameters;
  if (call.has_attribute("activation_alpha") || call.has_attribute(second))
    parameters.push_back(call.real("activation_alpha"));
  if (call.has_attribute(second)) parameters.push_back(call.real(second));
  return activated(call, convert_as(call, "Gemm").value, parameters);
}

/// Its weights have their channels last too.
Item channels_last_convolution(Call& call) {
  call.replace_input(1, move_axis(call.b, call.input(1), -1, 1));
  return convert_in_layout(call, "Conv", true);
}

Item product_with_gelu(Call& call) {
  Builder& b = call.b;
  const Value x = plus(b, matmul(b, call.input(0), call.input(1)), call.optional(2));
  return cast(b, gelu(b, widened(b, x), true), x->dtype());
}

Item gate_by_second_half(Call& call) {
  Builder& b = call.b;
  const Value x = widened(b, add(b, input_of_rank(call, 0, 3), call.input(1)));
  const Expr half = sym::floor_div(x->extent(2), 2);
  b.unify(half * 2, x->extent(2), "the last axis must have two halves");
  return cast(b, mul(b, slice(b, x, 2, 0, half), gelu(b, slice(b, x, 2, half, half))), call.input(0)->dtype());
}

/// With a gain and a bias for each channel, and perhaps a SiLU.
Value group_normalized(Call& call, Value image) {
  Builder& b = call.b;
  const Int channels = call.flag("channels_last", true) ? -1 : 1;
  const Value x = widened(b, move_axis(b, image, channels, 1));
  const Value normal = group_norm(b, x, count_attribute(call, "groups"), call.real("epsilon", 1e-5));
  const Value y = add(b, mul(b, normal, per_channel(b, call.input(1), x)), per_channel(b, call.input(2), x));
  return cast(b, move_axis(b, call.flag("activation") ? silu(b, y) : y, 1, channels), image->dtype());
}

Item skip_group_normalization(Call& call) {
  Builder& b = call.b;
  if (!call.flag("channels_last", true)) fail("the attribute 'channels_last' is supported only as 1");
  Value skip = call.input(3);
  if (skip->rank() == 2) skip = reshape(b, skip, {skip->extent(0), 1, 1, skip->extent(1)});
  const Value sum = plus(b, add(b, input_of_rank(call, 0, 4), skip), call.optional(4));
  call.set(1, sum);
  return group_normalized(call, sum);
}

}  // namespace

OpRows fused_ops() {
  return {
      {"com.microsoft::BiasAdd", [](Call& call) -> Item { return fold(call.b, Scalar::add, call.inputs()); }},
      {"com.microsoft::BiasSplitGelu", gate_by_second_half},
      {"com.microsoft::FusedConv", fused_convolution},
      {"com.microsoft::FusedGemm", fused_gemm},
      {"com.microsoft::GemmFastGelu", product_with_gelu},
      {"com.microsoft::GroupNorm", [](Call& call) -> Item { return group_normalized(call, call.input(0)); }},
      {"com.microsoft::NhwcConv", channels_last_convolution},
      {"com.microsoft::NhwcMaxPool", [](Call& call) -> Item { return convert_in_layout(call, "MaxPool", true); }},
      {"com.microsoft::SkipGroupNorm", skip_group_normalization},
  };
}

}  // namespace ferrule::onnx
