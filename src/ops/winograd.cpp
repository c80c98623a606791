// Winograd's minimal filtering. A tile of m x m results of a 3 x 3 convolution needs (m + 2)^2 multiplications, not
// 9 m^2, if the input tile d and the kernel g are first taken as polynomials and evaluated at a few points:
//
//   y = A [(G g G^T) * (B d B^T)] A^T,  with * elementwise and summed over the input channels.
//
// The points are 0, 1, -1 and infinity for m = 2. For m = 4, `winograd.hpp` has those besides 0 and infinity.
//
// The transforms mix a whole tile, so an infinity, a NaN or an overflow would reach results whose windows do not hold
// it. The op therefore keeps the plain kernels too, and means the direct convolution, which such a tile falls back on.
#include "ops/winograd.hpp"

#include <algorithm>

#include "ops/rules.hpp"

namespace ferrule::ir {
namespace {

using Matrix = std::vector<std::vector<double>>;

Matrix kernel_matrix(Int tile) {
  if (tile == 2) return {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  const auto row_for = [](double point, double other) {
    const double scale = 1 / (2 * point * point * (point * point - other * other));
    return std::vector{scale, scale * point, scale * point * point};
  };
  const double a = winograd_small_point;
  const double b = winograd_large_point;
  return {{1 / (a * a * b * b), 0, 0}, row_for(a, b), row_for(-a, b), row_for(b, a), row_for(-b, a), {0, 0, 1}};
}

/// M x M^T over the first two axes.
Value sandwiched(Builder& b, const Matrix& matrix, Value x) {
  const Int rows = std::ssize(matrix);
  const Int columns = std::ssize(matrix.front());
  const Tensor factors(DType::f32, {rows, rows, columns, columns});
  for (Int i = 0; float& factor : factors.values<float>()) {
    const Int point = i / (columns * columns);
    factor = static_cast<float>(matrix[point / rows][i / columns % columns] * matrix[point % rows][i % columns]);
    ++i;
  }
  Shape shape = x->shape();
  shape[0] = shape[1] = rows;
  const Exprs position = coordinates_of(shape);
  // Written out, the sum is elementwise, and so fuses with the packing of its result.
  Value sum = nullptr;
  for (Int term = 0; term < columns * columns; ++term) {
    Exprs read = position;
    read[0] = term / columns;
    read[1] = term % columns;
    const Value weights =
        view(b, constant(b, factors), {.shape = shape, .index = {position[0], position[1], read[0], read[1]}});
    const Value product = mul(b, view(b, x, {.shape = shape, .index = read}), weights);
    sum = sum ? add(b, sum, product) : product;
  }
  return sum;
}

Type infer_winograd(const Node& node) {
  expect_operands(node, 3);
  const Value tiles = node.input(0);
  const Value kernels = node.input(1);
  const auto& size = node.get<Exprs>("size");
  const auto fits = [&](Int side) {
    return kernels->rank() == 4 && size.size() == 2 && part(kernels->shape(), 0, 2) == Shape{side, side} &&
           tiles->rank() == 6 &&
           part(tiles->shape(), 1, 6) == Shape{sym::ceil_div(size[0], side - 2), sym::ceil_div(size[1], side - 2), side,
                                               side, kernels->extent(2)};
  };
  if ((!fits(4) && !fits(6)) || tiles->dtype() != DType::f32 || kernels->dtype() != DType::f32 ||
      node.input(2)->type != Type{DType::f32, {3, 3, kernels->extent(2), kernels->extent(3)}}) {
    fail("winograd cannot combine {} and {}", to_string(tiles->type), to_string(kernels->type));
  }
  return {DType::f32, {tiles->extent(0), size[0], size[1], kernels->extent(3)}};
}

Value decompose_winograd(Builder& b, const Node& node) {
  const Int tile = *node.input(1)->extent(0).constant() - 2;
  const Shape shape = joined(part(node.shape(), 0, 3), part(node.input(2)->shape(), 0, 3));
  const Exprs at = coordinates_of(shape);
  const Value patches = view(b, node.input(0),
                             {.shape = shape,
                              .index = {at[0], sym::floor_div(at[1], tile), sym::floor_div(at[2], tile),
                                        sym::mod(at[1], tile) + at[3], sym::mod(at[2], tile) + at[4], at[5]}});
  return contract(b, patches, node.input(2), 0, 3);
}

}  // namespace

const Op op::winograd{"winograd", infer_winograd, decompose_winograd};

Value winograd_conv(Builder& b, const Node& conv, Value x, Value weights, Int tile) {
  const Exprs size = part(conv.shape(), 2, 4);
  const auto& before = conv.get<Exprs>("before");
  View tiles{.shape = {x->extent(0), sym::ceil_div(size[0], tile), sym::ceil_div(size[1], tile), tile + 2, tile + 2,
                       x->extent(1)}};
  const Exprs at = coordinates_of(tiles.shape);
  tiles.index = {at[0], at[5]};
  for (const int i : {0, 1}) {
    tiles.index.push_back(at[1 + i] * tile + at[3 + i] - before[i]);
    tiles.guards.insert(tiles.guards.end(), {tiles.index.back(), x->extent(2 + i) - 1 - tiles.index.back()});
  }
  const Value plain = contiguous(b, transpose(b, weights, {2, 3, 1, 0}));
  const Values operands{view(b, x, tiles), sandwiched(b, kernel_matrix(tile), plain), plain};
  return move_axis(b, b.add(op::winograd, operands, {{"size", size}}), -1, 1);
}

}  // namespace ferrule::ir
