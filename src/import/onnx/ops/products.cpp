#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

Value scaled(Builder& b, Value x, double factor) {
  if (factor == 1) return x;
  if (is_float(x->dtype()) || factor == std::floor(factor)) return mul(b, x, factor);
  return cast(b, mul(b, cast(b, x, DType::f64), factor), x->dtype());
}

Item gemm(Call& call) {
  Builder& b = call.b;
  const auto operand = [&](std::size_t i, Text flag) {
    const Value x = i == 0 && call.opset >= 29 ? call.input(i) : input_of_rank(call, i, 2);
    return call.flag(flag) && x->rank() > 1 ? move_axis(b, x, -1, -2) : x;
  };
  const Value product = scaled(b, matmul(b, operand(0, "transA"), operand(1, "transB")), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  if (!call.has(2) || beta == 0) return product;
  return add(b, product, broadcast_to(b, scaled(b, call.input(2), beta), product->shape()));
}

Item fused_matmul(Call& call) {
  Builder& b = call.b;
  const auto operand = [&](std::size_t i, Text batch_flag, Text flag) {
    const Value x = call.flag(batch_flag) ? move_axis(b, call.input(i), 0, -2) : call.input(i);
    return call.flag(flag) && x->rank() > 1 ? move_axis(b, x, -1, -2) : x;
  };
  const Value product = matmul(b, operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB"));
  return scaled(b, product, call.real("alpha", 1));
}

Item grouped_matmul(Call& call) {
  Builder& b = call.b;
  const Value x = input_of_rank(call, 0, 2);
  const Value weights = call.flag("transB") ? move_axis(b, input_of_rank(call, 1, 3), 1, 2) : input_of_rank(call, 1, 3);
  const Value groups = input_of_rank(call, 2, 2);
  const Value y = expert_matmul(b, unsqueeze(b, x, 1), weights, groups);
  return call.has(3) ? add(b, y, take(b, call.input(3), groups, 0)) : y;
}

/// Gaussian elimination with partial pivoting.
Item determinant(Call& call) {
  const Value x = widened(call.b, call.input(0));
  const Shape batch = part(x->shape(), 0, checked_axis(-2, x->rank()));
  const Expr size = call.b.unify(x->extent(-1), x->extent(-2), "the matrices must be square");
  const auto eliminate = [&](Builder& b, Value step, const Values& carried) -> LoopStep {
    const Value matrix = carried[0];
    const Value row = unsqueeze(b, arange(b, size), 1);
    const auto column_of = [&](Value m) { return unsqueeze(b, pick(b, m, -1, step), -1); };
    const Value best =
        arg_extremum(b, Scalar::max, where(b, less(b, row, step), -1, abs(b, column_of(matrix))), -2, true);
    const Value source = where(b, equal(b, row, step), best, where(b, equal(b, row, best), step, row));
    const Value swapped = take_along(b, matrix, broadcast_to(b, source, matrix->shape()), -2);
    const Value pivot_row = unsqueeze(b, pick(b, swapped, -2, step), -2);
    const Value pivot = column_of(pivot_row);
    const Value factor =
        where(b, both(b, less(b, step, row), differ(b, pivot, 0)), div(b, column_of(swapped), pivot), 0);
    return {.carried = {sub(b, swapped, mul(b, factor, pivot_row)),
                        mul(b, carried[1], reshape(b, where(b, equal(b, best, step), pivot, neg(b, pivot)), batch))}};
  };
  const Values initial{reshape(call.b, x, joined(batch, {size, size})), full(call.b, batch, 1, x->dtype())};
  return cast(call.b, repeat(call, call.b, size, initial, eliminate)[1], call.input(0)->dtype());
}

}  // namespace

OpRows product_ops() {
  return {
      {"Det", determinant},
      {"Gemm", gemm},
      {"GroupedMatMul", grouped_matmul},
      {"MatMul", [](Call& call) -> Item { return matmul(call.b, call.input(0), call.input(1)); }},
      {"com.microsoft::FusedMatMul", fused_matmul},
      {"com.microsoft::TransposeMatMul", fused_matmul},
  };
}

}  // namespace ferrule::onnx
