// softmax(f(q k^T)) v  ->  attend(f(scores(q, k)), v), for any elementwise f: scales, masks, biases and caps.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "passes/passes.hpp"

namespace ferrule::passes {
namespace {

using namespace ir;

// Real chains have a handful of ops.
constexpr int max_chain = 16;

bool is_batched_product(Value value) {
  return value->is(op::contract) && !value->find<DType>("dtype") && value->get<Int>("depth") == 1 &&
         value->get<Int>("batch_axes") == value->rank() - 2;
}

bool only_rearranges(Value value) { return value->is(op::view) && value->find<Exprs>("inverse"); }

/// A value as the last product reads it: `index` is over the coordinates of the attention weights.
struct Reading {
  Value value;
  Exprs index;

  Reading through_view() const {
    return {value->input(0), sym::substitute(value->get<Exprs>("index"), sym::at(index))};
  }
};

class Matcher {
 public:
  Matcher(Builder& b, const Traits& traits, const std::unordered_map<Value, std::size_t>& uses, Value product)
      : b_(b),
        traits_(traits),
        uses_(uses),
        product_(product),
        shape_(product->input(0)->shape()),
        position_(coordinates_of(shape_)) {}

  Value match() {
    Reading weights{product_->input(0), position_};
    Zeroing zeroing = Zeroing::none;
    while (!weights.value->is(op::softmax)) {
      const Value value = weights.value;
      if (use_count(value) != 1) return nullptr;
      if (only_rearranges(value)) {
        weights = weights.through_view();
      } else if (is_map(value, Scalar::cast) && is_float(value->input(0)->dtype())) {
        weights.value = value->input(0);
      } else if (zeroing = zeroing_in(value); zeroing != Zeroing::none) {
        weights.value = value->input(2);
      } else {
        return nullptr;
      }
    }
    // Testing for NaN reads the weights twice more, and testing for a masked row reads the logits.
    if (use_count(weights.value) != (zeroing == Zeroing::nan ? 3 : 1) || !reads_whole(weights, 1)) return nullptr;
    const Value logits = with_scores({weights.value->input(0), weights.index}, 0, zeroing == Zeroing::masked ? 2 : 1);
    if (!logits || logits->dtype() == DType::f64) return nullptr;
    return b_.add(op::attend, {logits, product_->input(1)}, {{"zeroing", static_cast<Int>(zeroing)}});
  }

 private:
  std::size_t use_count(Value value) const { return uses_.contains(value) ? uses_.at(value) : 0; }

  /// Finds what `attention_weights` builds.
  static Zeroing zeroing_in(Value value) {
    if (!is_map(value, Scalar::select) || !value->input(2)->is(op::softmax) || !is_number(value->input(1), 0))
      return Zeroing::none;
    const Value weights = value->input(2);
    if (is_map(value->input(0), Scalar::ne) && value->input(0)->inputs == Values{weights, weights}) return Zeroing::nan;
    const Value test = viewed(value->input(0));
    if (!is_map(test, Scalar::eq) || !is_number(test->input(1), -INFINITY)) return Zeroing::none;
    const Value peak = viewed(test->input(0));
    const View spread = view_of(value->input(0));
    const View kept = view_of(test->input(0));
    const bool is_own_peak = peak->is(op::reduce) && peak->get<Scalar>("op") == Scalar::max &&
                             peak->input(0) == weights->input(0) && spread.guards.empty() && kept.guards.empty() &&
                             sym::substitute(kept.index, sym::at(spread.index)) ==
                                 part(coordinates_of(value->shape()), 0, value->rank() - 1);
    return is_own_peak ? Zeroing::masked : Zeroing::none;
  }

  /// Whether the last `count` axes of the value are the last `count` axes of the weights, and no others move with them.
  bool reads_whole(const Reading& reading, int count) const {
    const int rank = reading.value->rank();
    for (int back = 1; back <= count; ++back) {
      const Expr coordinate = position_.end()[-back];
      if (reading.index[rank - back] != coordinate || reading.value->extent(-back) != shape_.end()[-back]) return false;
      const auto moves = [&](Expr e) { return e.depends_on(coordinate); };
      if (std::any_of(reading.index.begin(), reading.index.end() - count, moves)) return false;
    }
    return true;
  }

  Value as_read(const Reading& reading) { return view(b_, reading.value, {.shape = shape_, .index = reading.index}); }

  /// Takes a scalar factor off a query or a key, so that the product behind it is read in place.
  Value without_factor(Value operand, Values& factors) {
    const Value source = viewed(operand);
    const View how = view_of(operand);
    if (!is_map(source, Scalar::mul) || !how.guards.empty()) return operand;
    for (const int side : {1, 0}) {
      const View factor = view_of(source->input(side));
      if (viewed(source->input(side))->elements() != 1 || !factor.guards.empty()) continue;
      factors.push_back(reshape(b_, viewed(source->input(side)), {}));
      return view(b_, source->input(1 - side), how);
    }
    return operand;
  }

  Value scores_of(const Reading& reading) {
    const Value product = reading.value;
    if (product->is_static()) return nullptr;  // It is computed once, with the other constants.
    const auto key_width = product->input(0)->extent(-1).constant();
    const auto value_width = product_->extent(-1).constant();
    const DType type = traits_.type_of(*product_, true);
    if (!reads_whole(reading, 2) || !key_width || !value_width || product->dtype() != product_->dtype() ||
        traits_.type_of(*product, true) != type || !traits_.fuses_attention(type, *key_width, *value_width)) {
      return nullptr;
    }
    Values factors;
    const auto operand = [&](Value matrix) {
      const Shape shape = joined(part(shape_, 0, std::ssize(shape_) - 2), {matrix->extent(-2), matrix->extent(-1)});
      const Exprs index = joined(part(reading.index, 0, product->rank() - 2),
                                 part(coordinates_of(shape), std::ssize(shape) - 2, std::ssize(shape)));
      return view(b_, without_factor(matrix, factors), {.shape = shape, .index = index});
    };
    const Value scores =
        b_.add(op::scores, {operand(product->input(0)), operand(move_axis(b_, product->input(1), -1, -2))});
    if (factors.empty()) return scores;
    return mul(b_, scores, factors.size() == 1 ? factors[0] : mul(b_, factors[0], factors[1]));
  }

  /// The value in the weights' shape, with a product in it turned into `scores`. Null if it holds none.
  Value with_scores(const Reading& reading, int depth, std::size_t uses = 1) {
    const Value value = reading.value;
    if (use_count(value) != uses || depth == max_chain) return nullptr;
    if (is_batched_product(value)) return scores_of(reading);
    if (only_rearranges(value)) return with_scores(reading.through_view(), depth + 1);
    if (!value->is(op::map)) return nullptr;
    for (std::size_t i = 0; i < value->inputs.size(); ++i) {
      const Value found = with_scores({value->input(i), reading.index}, depth + 1);
      if (!found) continue;
      Values inputs;
      for (const Value input : value->inputs)
        inputs.push_back(inputs.size() == i ? found : as_read({input, reading.index}));
      return b_.add(op::map, inputs, value->attributes);
    }
    return nullptr;
  }

  Builder& b_;
  const Traits& traits_;
  const std::unordered_map<Value, std::size_t>& uses_;
  Value product_;
  Shape shape_;
  Exprs position_;
};

}  // namespace

Graph recognize_attention(const Graph& graph, const Traits& traits) {
  if (std::ranges::count(graph.nodes(), &op::softmax, &Node::op) == 0) return graph;
  const std::vector<Values> users = uses_of(graph);
  std::unordered_map<Value, std::size_t> uses;
  return rewrite(graph, [&](Builder& b, const Node& old, const Values& inputs) {
    Value value = b.add(*old.op, inputs, old.attributes);
    if (const Value fused = is_batched_product(value) ? Matcher(b, traits, uses, value).match() : nullptr)
      value = fused;
    uses[value] += users[old.id].size();
    return value;
  });
}

}  // namespace ferrule::passes
