#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item layer_normalization(Call& call) {
  Builder& b = call.b;
  call.ignore("stash_type");
  const Value normalized = layer_norm(b, call.input(0), call.integer("axis", -1), call.real("epsilon", 1e-5));
  const Value scaled = mul(b, normalized, call.input(1));
  return call.has(2) ? add(b, scaled, call.input(2)) : scaled;
}

}  // namespace

OpRows normalization_ops() {
  return {
      {"LayerNormalization", layer_normalization},
  };
}

}  // namespace ferrule::onnx
