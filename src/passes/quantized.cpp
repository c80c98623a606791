// A product of decoded operands becomes a product of their codes:
//
//   ((A - a) s) ((B - b) t)  ->  (A B - a columns(B - b) - b rows(A)) s t
//
// where zero points a, b and scales s, t do not change along the depth, and `columns` and `rows` are sums along it.
// Integer codes are summed in i32, so nothing is rounded before the scales are applied.
#include <algorithm>
#include <cmath>
#include <map>

#include "ops/ops.hpp"
#include "passes/layouts.hpp"
#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// More products of bytes than this could overflow an i32, which a float would not.
constexpr Int max_integer_depth = INT32_MAX / (255 * 255);

bool is_byte(DType dtype) { return dtype == DType::u8 || dtype == DType::i8; }

/// The codes that a value was cast from. A cast from an 8-bit float is a look-up in a table.
Value codes_of(Value value) {
  if (is_map(value, Scalar::cast)) return is_byte(value->input(0)->dtype()) ? value->input(0) : nullptr;
  if (!value->is(op::gather) || value->inputs.size() != 2 || !value->input(0)->is(op::constant)) return nullptr;
  const Value position = value->input(1);
  if (!is_map(position, Scalar::cast) || !is_map(position->input(0), Scalar::bitcast)) return nullptr;
  const Value codes = position->input(0)->input(0);
  const auto& table = value->input(0)->get<Tensor>("value");
  if (codes->dtype() != DType::f8e4m3 || position->input(0)->dtype() != DType::u8 || table.shape() != Ints{256} ||
      value->get<Exprs>("index") != Exprs{sym::variable(0, 256)}) {
    return nullptr;
  }
  for (int code = 0; code < 256; ++code) {
    const double meant = load_element(codes->dtype(), &code, 0).real;
    const double found = element(table, code).real;
    if (meant != found && !(std::isnan(meant) && std::isnan(found))) return nullptr;
  }
  return codes;
}

/// Whether a zero point is a constant, and `holds` for each of its elements.
template <class Test>
bool is_always(Value value, Test holds) {
  while (view_of(value).guards.empty() && (value->is(op::view) || (is_map(value, Scalar::cast) && codes_of(value)))) {
    value = value->input(0);
  }
  if (!value->is(op::constant)) return false;
  const auto& tensor = value->get<Tensor>("value");
  for (Int i = 0; i < tensor.size(); ++i) {
    if (!holds(to_double(element(tensor, i), tensor.dtype()))) return false;
  }
  return true;
}

bool equals(Value zero_point, double number) {
  return zero_point ? is_always(zero_point, [&](double x) { return x == number; }) : number == 0;
}

bool fits_byte(Value zero_point, DType codes) {
  const double lowest = codes == DType::i8 ? -128 : 0;
  const Value origin = codes_of(viewed(zero_point));
  return origin
             ? origin->dtype() == codes
             : is_always(zero_point, [&](double x) { return x == std::floor(x) && x >= lowest && x < lowest + 256; });
}

/// Whether a float has been rounded and clamped, so that a cast to this type and back changes nothing.
bool is_code(Value value, DType codes) {
  for (const Scalar step : {Scalar::min, Scalar::max, Scalar::add}) {
    if (step == Scalar::add && !is_map(value, step)) break;
    if (value->dtype() != DType::f32 || !is_map(value, step) || !fits_byte(value->input(1), codes)) return false;
    value = value->input(0);
  }
  return is_map(value, Scalar::round);
}

/// A shift that brings constant codes within 64 of zero, as those of 7 bits are. A pair of products with bytes then
/// fits in an i16.
std::optional<int> small_shift(Value codes) {
  if (!view_of(codes).guards.empty() || !viewed(codes)->is(op::constant)) return std::nullopt;
  const auto& tensor = viewed(codes)->get<Tensor>("value");
  const bool is_signed = tensor.dtype() == DType::i8;
  const std::uint8_t flip = is_signed ? 128 : 0;
  std::uint8_t low = 255;
  std::uint8_t high = 0;
  for (const std::uint8_t code : std::span(static_cast<const std::uint8_t*>(tensor.data()), tensor.bytes())) {
    low = std::min<std::uint8_t>(low, code ^ flip);
    high = std::max<std::uint8_t>(high, code ^ flip);
  }
  if (high < low || high - low > 128) return std::nullopt;
  return std::clamp(128, high - 64, low + 64) - flip;
}

/// An operand that is `(codes - zero_point) * scale`, read through `how`.
struct Decoded {
  View how;
  Value codes = nullptr;
  Value zero_point = nullptr;
  Value scale = nullptr;
  /// The position in the operand for each position in the product, at depth 0.
  Exprs at_result;
  bool has_scaled_squares = false;  ///< Its scale then does change along the depth, and the product applies it.
};

/// Whether an index into a matrix's scales is the same within each square.
bool is_same_in_squares(const Exprs& index, const Shape& matrix) {
  Exprs corner = coordinates_of(matrix);
  for (Expr& along : corner) along = sym::floor_div(along, scaled_square) * scaled_square;
  return matrix.size() == 2 && sym::substitute(index, sym::at(corner)) == index;
}

std::optional<Decoded> decoded(const Node& product, std::size_t side) {
  const Value operand = product.input(side);
  Decoded found{view_of(operand)};
  Value value = viewed(operand);
  if (is_map(value, Scalar::mul) && is_float(value->dtype()))
    found.scale = std::exchange(value, value->input(0))->input(1);
  if (is_map(value, Scalar::sub)) found.zero_point = std::exchange(value, value->input(0))->input(1);
  found.codes = codes_of(value);
  if (!found.codes || (!found.how.guards.empty() && (side == 1 || found.how.fill != 0))) return std::nullopt;
  if (found.zero_point && !(is_byte(found.codes->dtype()) ? fits_byte(found.zero_point, found.codes->dtype())
                                                          : equals(found.zero_point, 0))) {
    return std::nullopt;
  }

  const Exprs result = coordinates_of(product.shape());
  const Int depth = product.get<Int>("depth");
  const Int first = side == 0 ? product.rank() - 1 : product.get<Int>("batch_axes");
  found.at_result = joined(joined(part(result, 0, first), Exprs(depth, 0)), Exprs(side, result.back()));
  const Exprs summed = part(coordinates_of(operand->shape()), first, first + depth);
  for (const Value parameter : {found.zero_point, found.scale}) {
    if (!parameter) continue;
    const Exprs index = sym::substitute(view_of(parameter).index, sym::at(found.how.index));
    const auto moves = [&](Expr e) {
      return std::ranges::any_of(summed, [&](Expr along) { return e.depends_on(along); });
    };
    const bool is_moving = std::ranges::any_of(index, moves);
    found.has_scaled_squares = is_moving && side == 1 && parameter == found.scale &&
                               found.codes->dtype() == DType::f8e4m3 && is_same_in_squares(index, operand->shape());
    if (!view_of(parameter).guards.empty() || (is_moving && !found.has_scaled_squares) ||
        (!found.how.guards.empty() && viewed(parameter)->elements() != 1)) {
      return std::nullopt;
    }
  }
  return found;
}

class Rewriter {
 public:
  Rewriter(const Graph& graph, const Traits& traits)
      : traits_(traits), renamed_(graph.nodes().size()), follows_product_(renamed_.size()) {
    for (const Node& node : graph.nodes()) {
      if (!node.is(op::contract) || node.is_static() || (node.dtype() != DType::f32 && node.dtype() != DType::i32))
        continue;
      const auto lhs = decoded(node, 0);
      const auto rhs = decoded(node, 1);
      if (!lhs || !rhs) continue;
      if (rhs->has_scaled_squares && traits.is_decomposed(node)) continue;
      if (traits.multiplies_f8 && lhs->codes->dtype() == DType::f8e4m3 && rhs->codes->dtype() == DType::f8e4m3) {
        products_.emplace(&node, std::pair(*lhs, *rhs));
      } else if (is_integer_product(node, *lhs, *rhs)) {
        products_.emplace(&node, std::pair(*lhs, *rhs));
        activations_.insert(root_of(lhs->codes));
      }
    }
    if (traits.multiplies_small_bytes) find_small_shifts();
  }

  bool has_work() const { return !products_.empty(); }

  Value visit(Builder& b, const Node& old, const Values& inputs) {
    Value& value = renamed_[old.id];
    follows_product_[old.id] =
        products_.contains(&old) || (old.is(op::map) && std::ranges::any_of(old.inputs, [&](Value input) {
                                       return follows_product_[viewed(input)->id];
                                     }));
    if (products_.contains(&old)) return value = product(b, old);
    const bool widens = is_map(&old, Scalar::cast) && (old.dtype() == DType::f32 || old.dtype() == DType::i32);
    if (widens && activations_.contains(root_of(old.input(0)))) {
      // Other readers, such as a residual, share the product's form, so that the codes are stored once.
      value = cast(b, unsigned_codes(b, old.input(0)), old.dtype());
      return value = shift_of(old.input(0)) == 0 ? value : sub(b, value, shift_of(old.input(0)));
    }
    if (const Value cheaper = requantizing_step(b, old, inputs)) return value = cheaper;
    return value = b.add(*old.op, inputs, old.attributes);
  }

 private:
  static Value root_of(Value codes) { return view_of(codes).guards.empty() ? viewed(codes) : codes; }
  static int shift_of(Value codes) { return codes->dtype() == DType::i8 ? 128 : 0; }
  static bool is_centered(const Decoded& lhs) { return equals(lhs.zero_point, -shift_of(lhs.codes)); }

  /// For all products or for none, since they may share their left operands.
  void find_small_shifts() {
    for (const auto& [product, sides] : products_) {
      const auto shift = small_shift(sides.second.codes);
      if (!shift) return small_shifts_.clear();
      small_shifts_[product] = *shift;
    }
  }

  std::pair<DType, DType> operand_types() const {
    return small_shifts_.empty() ? *traits_.integer_operands : std::pair(DType::u8, DType::i8);
  }

  bool is_integer_product(const Node& node, const Decoded& lhs, const Decoded& rhs) const {
    const Expr depth = sym::product(std::span(lhs.how.shape).subspan(node.rank() - 1));
    return traits_.integer_operands && is_byte(lhs.codes->dtype()) && is_byte(rhs.codes->dtype()) &&
           (node.dtype() == DType::i32 || depth.range().high <= max_integer_depth) &&
           (is_centered(lhs) || as_padding(lhs.codes->shape(), lhs.how));
  }

  /// With a matrix unit, turning sums back into codes takes longer than the product. Scaling after the sum has moved
  /// the last bit already, so a division by the next scale may be a multiplication.
  Value requantizing_step(Builder& b, const Node& old, const Values& inputs) const {
    if (!follows_product_[old.id] || old.dtype() != DType::f32) return nullptr;
    if (is_map(&old, Scalar::div)) {
      const auto scale = uniform_value(inputs[1]);
      return scale && std::isnormal(static_cast<float>(1 / scale->real)) ? mul(b, inputs[0], 1 / scale->real) : nullptr;
    }
    const bool decodes =
        is_map(&old, Scalar::cast) && is_map(old.input(0), Scalar::cast) && is_byte(old.input(0)->dtype());
    return decodes && is_code(old.input(0)->input(0), old.input(0)->dtype()) ? renamed_[old.input(0)->input(0)->id]
                                                                             : nullptr;
  }

  Value unsigned_codes(Builder& b, Value codes) const {
    const Value root = root_of(codes);
    Value stored = renamed_[root->id];
    if (shift_of(codes) != 0) stored = add(b, cast(b, stored, DType::i32), shift_of(codes));
    stored = cast(b, stored, operand_types().first);
    return root == codes ? stored : view(b, stored, view_of(codes));
  }

  /// The zero point as i32, in the shape of the codes or as a scalar.
  Value zero_point_of(Builder& b, const Decoded& side) const {
    if (!side.zero_point) return scalar(b, 0, DType::i32);
    const Value each = cast(b, renamed_[viewed(side.zero_point)->id], DType::i32);
    return each->elements() == 1 ? reshape(b, each, {}) : view(b, each, view_of(side.zero_point));
  }

  static Value for_result(Builder& b, Value parameter, const Decoded& side, const Shape& shape) {
    parameter = broadcast_to(b, parameter, side.codes->shape());
    return view(b, parameter, {.shape = shape, .index = sym::substitute(side.how.index, sym::at(side.at_result))});
  }

  /// Padding stands for the real number 0, whose code is the zero point.
  Value left_operand(Builder& b, const Decoded& lhs, Value zero_point) const {
    const Value codes = unsigned_codes(b, lhs.codes);
    if (is_centered(lhs) || lhs.how.guards.empty()) return view(b, codes, lhs.how);
    const auto [before, after, how] = as_padding(codes->shape(), lhs.how).value();
    const Value is_inside = pad(b, full(b, codes->shape(), 1, DType::boolean), before, after);
    return view(b, where(b, is_inside, pad(b, codes, before, after), cast(b, zero_point, codes->dtype())), how);
  }

  Value integer_sums(Builder& b, const Node& old, const Decoded& lhs, const Decoded& rhs) const {
    const Int batch = old.get<Int>("batch_axes");
    const Int depth = old.get<Int>("depth");
    const auto sums_along_depth = [&](Value operand, Int first, const Decoded& side) {
      Ints axes(depth);
      for (Int& axis : axes) axis = first++;
      const Value sums = reduce(b, Scalar::add, cast(b, operand, DType::i32), axes, true);
      return view(b, sums, {.shape = old.shape(), .index = side.at_result});
    };
    const Value left_zero = add(b, zero_point_of(b, lhs), shift_of(lhs.codes));
    const Value left = left_operand(b, lhs, left_zero);

    // A wide right operand has room for its zero point. A byte has room only for a shift to signed codes.
    const DType right_type = operand_types().second;
    const Value codes = cast(b, renamed_[rhs.codes->id], DType::i32);
    const Value centered = sub(b, codes, zero_point_of(b, rhs));
    const int shift = small_shifts_.empty() ? 128 - shift_of(rhs.codes) : small_shifts_.at(&old);
    const bool is_absorbed = size_of(right_type) > 1 || equals(rhs.zero_point, shift);
    const Value right = view(b, cast(b, is_absorbed ? centered : sub(b, codes, shift), right_type), rhs.how);

    Value sums = contract(b, left, right, batch, depth, DType::i32);
    if (!small_shifts_.empty())
      sums = b.add(op::contract, sums->inputs, joined(sums->attributes, {{"rhs_is_small", Int{1}}}));
    if (!is_centered(lhs)) {
      sums = sub(
          b, sums,
          mul(b, for_result(b, left_zero, lhs, old.shape()), sums_along_depth(view(b, centered, rhs.how), batch, rhs)));
    }
    if (is_absorbed) return sums;
    const Value right_zero = for_result(b, sub(b, zero_point_of(b, rhs), shift), rhs, old.shape());
    return sub(b, sums, mul(b, right_zero, sums_along_depth(left, old.rank() - 1, lhs)));
  }

  Value product(Builder& b, const Node& old) const {
    const auto& [lhs, rhs] = products_.at(&old);
    const auto as_read = [&](const Decoded& side) { return view(b, renamed_[side.codes->id], side.how); };
    Value sums = is_byte(lhs.codes->dtype()) ? cast(b, integer_sums(b, old, lhs, rhs), old.dtype())
                                             : contract(b, as_read(lhs), as_read(rhs), old.get<Int>("batch_axes"),
                                                        old.get<Int>("depth"), DType::f32);
    if (rhs.has_scaled_squares) {
      Shape squares = rhs.how.shape;
      for (Expr& extent : squares) extent = sym::ceil_div(extent, scaled_square);
      Exprs corners = coordinates_of(squares);
      for (Expr& along : corners) along = along * scaled_square;
      const Value scales = view(b, view(b, renamed_[rhs.scale->id], rhs.how), {.shape = squares, .index = corners});
      sums = b.add(op::contract, joined(sums->inputs, {scales}), sums->attributes);
    }
    Value scale = nullptr;
    for (const Decoded* side : {&lhs, &rhs}) {
      if (!side->scale || side->has_scaled_squares) continue;
      const Value factor = for_result(b, renamed_[side->scale->id], *side, old.shape());
      scale = scale ? mul(b, scale, factor) : factor;
    }
    return scale ? mul(b, sums, scale) : sums;
  }

  const Traits& traits_;
  Values renamed_;
  std::vector<bool> follows_product_;
  std::map<Value, std::pair<Decoded, Decoded>> products_;
  std::set<Value> activations_;
  std::map<Value, int> small_shifts_;
};

}  // namespace

bool is_quantized(Value value) {
  value = viewed(value);
  for (const Scalar step : {Scalar::mul, Scalar::sub}) value = is_map(value, step) ? value->input(0) : value;
  return codes_of(value) != nullptr;
}

Graph multiply_codes(const Graph& graph, const Traits& traits) {
  Rewriter rewriter(graph, traits);
  if (!rewriter.has_work()) return graph;
  return rewrite(graph,
                 [&](Builder& b, const Node& old, const Values& inputs) { return rewriter.visit(b, old, inputs); });
}

}  // namespace ferrule::passes
