// Gradients of products, convolutions and attention.
#include <algorithm>
#include <numeric>

#include "ops/rules.hpp"
#include "transforms/tape.hpp"

namespace ferrule::transforms {
namespace {

void contract_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  Value lhs = node.input(0);
  const Value rhs = node.input(1);
  const Int batch = node.get<Int>("batch_axes");
  const Int depth = node.get<Int>("depth");
  if (node.find<DType>("dtype")) fail("{}: a product of codes has no gradient", node.source);
  tape.add(lhs, [&] {
    const Shape flat{sym::product(part(rhs->shape(), batch, batch + depth)), rhs->extent(-1)};
    const Value matrix = reshape(b, rhs, joined(part(rhs->shape(), 0, batch), flat));
    return reshape(b, contract(b, g, move_axis(b, matrix, -1, -2), batch, 1), lhs->shape());
  });
  tape.add(rhs, [&] {
    if (lhs->rank() == batch + depth) {
      lhs = unsqueeze(b, lhs, batch);
      g = unsqueeze(b, g, batch);
    }
    const Int rows_end = lhs->rank() - depth;
    const Ints order =
        joined(joined(axes_between(0, batch), axes_between(rows_end, lhs->rank())), axes_between(batch, rows_end));
    Attributes attributes{{"batch_axes", batch}, {"depth", rows_end - batch}};
    if (!node.find<Int>("depth_is_outer")) attributes.emplace_back("depth_is_outer", Int{1});
    // The gradient of a transposed matrix is computed the other way round, so that it is written row by row.
    const bool is_turned =
        batch == 0 && rhs->rank() == 2 &&
        view_of(rhs).index == Exprs{coordinates_of(rhs->shape())[1], coordinates_of(rhs->shape())[0]};
    if (is_turned) return move_axis(b, b.add(op::contract, {move_axis(b, g, -1, 0), lhs}, attributes), 0, 1);
    return b.add(op::contract, {transpose(b, lhs, order), g}, attributes);
  });
}

/// The gradient of a convolution's input. With a stride, the input's positions fall into phases that each meet their
/// own few taps, so each phase is a plain convolution of the cotangent, and nothing is multiplied by an inserted zero.
class InputGradient {
 public:
  InputGradient(Builder& builder, const Node& conv, Value g) : b_(builder), conv_(conv), g_(g) {}

  Value build() {
    const Value weights = conv_.input(1);
    const Int groups = conv_.get<Int>("groups");
    const Shape kernel = part(weights->shape(), 2, weights->rank());
    const Expr outputs = sym::floor_div(weights->extent(0), groups);
    const Value grouped = reshape(b_, weights, joined({groups, outputs, weights->extent(1)}, kernel));
    return along(0, reshape(b_, move_axis(b_, grouped, 1, 2), joined({groups * weights->extent(1), outputs}, kernel)),
                 {});
  }

 private:
  /// `weights` and `window` are settled for the axes before `axis`.
  Value along(int axis, Value weights, const Window& window) {
    if (axis + 2 == weights->rank()) return conv(b_, g_, weights, window, conv_.get<Int>("groups"));
    const Int stride = conv_.get<Ints>("strides")[axis];
    const Int dilation = conv_.get<Ints>("dilations")[axis];
    const Int taps = *weights->extent(axis + 2).constant();
    const Expr size = conv_.input(0)->extent(axis + 2);
    const Expr before = conv_.get<Exprs>("before")[axis];
    // Padding that is not known yet is computed too, and cut off afterwards.
    const Expr margin = before.constant() || stride == 1 ? 0 : before;
    const Expr length = sym::ceil_div(size + margin, stride);
    const Int tap_step = stride / std::gcd(stride, dilation);

    Values phases(stride);
    for (Int tap = taps - 1; tap >= std::max<Int>(taps - tap_step, 0); --tap) {
      const Expr reach = tap * dilation - (before - margin);
      const Int count = tap / tap_step + 1;
      const Int spacing = dilation * tap_step / stride;
      const Expr front = sym::floor_div(reach, stride);
      const Expr back = length + (count - 1) * spacing - g_->extent(axis + 2) - front;
      phases[*sym::mod(reach, stride).constant()] =
          along(axis + 1, slice(b_, weights, axis + 2, tap, count, -tap_step),
                {joined(window.strides, {1}), joined(window.dilations, {spacing}), joined(window.before, {front}),
                 joined(window.after, {back})});
    }
    const Value any = *std::ranges::find_if(phases, std::identity());
    if (stride == 1) return with_extent(any, axis + 2, size);
    for (Value& phase : phases) phase = unsqueeze(b_, phase ? phase : zeros_like(b_, any), axis + 3);
    Shape shape = any->shape();
    shape[axis + 2] *= stride;
    return slice(b_, reshape(b_, concat(b_, phases, axis + 3), shape), axis + 2, margin, size);
  }

  Value with_extent(Value x, int axis, Expr extent) {
    Shape shape = x->shape();
    shape[axis] = extent;
    return with_shape(b_, x, shape);
  }

  Builder& b_;
  const Node& conv_;
  const Value g_;
};

void conv_rule(Tape& tape, const Node& node, Value g) {
  const auto kernel = fixed_sizes(part(node.input(1)->shape(), 2, node.rank()));
  // Windows that do not overlap are only a rearrangement, and their decomposition needs no help.
  const bool overlaps = kernel && !std::ranges::equal(*kernel, node.get<Ints>("strides"), std::less_equal());
  tape.add(node.input(0), [&] {
    return overlaps ? InputGradient(tape.b, node, g).build() : through_decomposition(tape.b, node, 0, g);
  });
  tape.add(node.input(1), [&] { return through_decomposition(tape.b, node, 1, g); });
}

void overlap_add_rule(Tape& tape, const Node& node, Value g) {
  const Value patches = node.input(0);
  const Shape kernel = part(patches->shape(), node.rank(), patches->rank());
  Window window{node.get<Ints>("strides"), node.get<Ints>("dilations"), node.get<Exprs>("before")};
  for (int i = 0; i < std::ssize(kernel); ++i) {
    const Expr covered = (patches->extent(2 + i) - 1) * window.strides[i] + (kernel[i] - 1) * window.dilations[i] + 1;
    window.after.push_back(covered - window.before[i] - node.extent(2 + i));
  }
  tape.add(patches, with_shape(tape.b, windows(tape.b, g, kernel, window, 0), patches->shape()));
}

// Attention's gradients are attention-like products whose weights are computed again from the scores, a block at a
// time.

/// `weights` with their last two axes exchanged, still elementwise in scores. Null if they hold none.
Value transposed_scores(Builder& b, Value weights, std::map<Value, Value>& done) {
  if (weights->is(op::scores)) return b.add(op::scores, {weights->input(1), weights->input(0)});
  if (!weights->is(op::map) && !weights->is(op::times_slope)) return nullptr;
  if (done.contains(weights)) return done[weights];
  Values operands;
  for (const Value input : weights->inputs) operands.push_back(transposed_scores(b, input, done));
  if (std::ranges::none_of(operands, std::identity())) return done[weights] = nullptr;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i]) operands[i] = move_axis(b, weights->input(i), -1, -2);
  }
  return done[weights] = b.add(*weights->op, operands, weights->attributes);
}

Value weighed_by_transpose(Builder& b, Value weights, Value values) {
  std::map<Value, Value> done;
  return attend(b, transposed_scores(b, weights, done), values, Weighing::as_given);
}

void attend_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  ensure(weighing_of(node) == Weighing::softmax, "a gradient of attention was not prepared");
  const Value logits = node.input(0);
  const Value values = node.input(1);
  const Value unused = full(b, joined(part(values->shape(), 0, values->rank() - 1), {2}), 0, values->dtype());
  const Value statistics = attend(b, logits, unused, Weighing::statistics);
  const Value total = slice(b, statistics, -1, 1, 1);
  const auto unless_masked = [&](Value x) {
    return zeroing_of(node) != Zeroing::none ? where(b, recomputed(b, is_nan(b, total)), 0, x) : x;
  };
  const Value peak = unless_masked(slice(b, statistics, -1, 0, 1));
  // The cotangent is divided by the total in place of the weights, which are many more.
  const Value weights = exp(b, sub(b, logits, peak));
  const Value share = mul(b, g, unless_masked(div(b, 1, total)));
  tape.add(values, [&] { return weighed_by_transpose(b, weights, share); });
  tape.add(logits, [&] {
    const Value expected = reduce(b, Scalar::add, mul(b, share, &node), {-1}, true);
    return mul(b, weights, sub(b, b.add(op::scores, {share, values}), expected));
  });
}

void scores_rule(Tape& tape, const Node& node, Value g) {
  tape.add(node.input(0), [&] { return attend(tape.b, g, node.input(1), Weighing::as_given); });
  tape.add(node.input(1), [&] { return weighed_by_transpose(tape.b, g, node.input(0)); });
}

}  // namespace

GradientRules product_rules() {
  return {{&op::contract, contract_rule},
          {&op::conv, conv_rule},
          {&op::overlap_add, overlap_add_rule},
          {&op::attend, attend_rule},
          {&op::scores, scores_rule}};
}

}  // namespace ferrule::transforms
