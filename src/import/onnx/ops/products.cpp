#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Item gemm(Call& call) {
  Builder& b = call.b;
  const auto operand = [&](std::size_t i, Text flag) {
    if (call.input(i)->rank() != 2) fail("input {} must be a matrix, not {}", i, to_string(call.input(i)->type));
    return call.flag(flag) ? transpose(b, call.input(i), {1, 0}) : call.input(i);
  };
  const auto scaled = [&](Value x, double factor) { return factor == 1 ? x : mul(b, x, factor); };
  const Value product = scaled(matmul(b, operand(0, "transA"), operand(1, "transB")), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  if (!call.has(2) || beta == 0) return product;
  return add(b, product, broadcast_to(b, scaled(call.input(2), beta), product->shape()));
}

}  // namespace

OpRows product_ops() {
  return {
      {"Gemm", gemm},
      {"MatMul", [](Call& call) -> Item { return matmul(call.b, call.input(0), call.input(1)); }},
  };
}

}  // namespace ferrule::onnx
