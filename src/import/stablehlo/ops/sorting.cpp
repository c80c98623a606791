// Sorts and selections. The graph sorts by a key, so a comparator is taken apart into the keys that it compares.
#include "import/stablehlo/computation.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/selection.hpp"
#include "ops/special.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

struct Key {
  Value values;
  bool is_descending;
};

/// A region over pairs of elements: of each operand, that of the left element and then that of the right one.
class Comparator {
 public:
  Comparator(const Call& call, const Items& operands) : b_(call.b), region_(call, in_pairs(operands)) {
    auto next = region_.parameters.begin();
    for (const Item& item : operands) {
      const Values parts = parts_of({item});
      const Values left(next, next + std::ssize(parts));
      const Values right(next + std::ssize(parts), next + 2 * std::ssize(parts));
      next += 2 * std::ssize(parts);
      all_left_ = joined(joined(all_left_, left), left);
      all_right_ = joined(joined(all_right_, right), right);
      tensors_ = joined(joined(tensors_, parts), parts);
    }
  }

  /// The most significant first. The region must be `a < b`, or `a < b or (a == b and ...)`.
  std::vector<Key> keys() const {
    if (region_.results.size() != 1) refuse();
    std::vector<Key> keys;
    Value rest = region_.results.front();
    while (is_map(rest, Scalar::bit_or)) {
      const Value first = rest->input(0);
      const Value tie = rest->input(1);
      if (!is_map(tie, Scalar::bit_and) || !is_map(tie->input(0), Scalar::eq) ||
          !std::ranges::is_permutation(tie->input(0)->inputs, first->inputs)) {
        refuse();
      }
      keys.push_back(key_in(first));
      rest = tie->input(1);
    }
    keys.push_back(key_in(rest));
    return keys;
  }

 private:
  static Items in_pairs(const Items& operands) {
    Items pairs;
    for (const Item& item : operands) pairs.insert(pairs.end(), {item, item});
    return pairs;
  }

  [[noreturn]] static void refuse() {
    fail("its comparator must compare one key of both elements with LT or GT, or several keys in turn");
  }

  /// Whether `x` depends on the left element alone, and `y` is the same function of the right one.
  bool are_left_and_right(Value x, Value y) const {
    return region_.applied(b_, {x}, all_left_).front() == x && region_.applied(b_, {x}, all_right_).front() == y;
  }

  Key key_in(Value comparison) const {
    if (!is_map(comparison, Scalar::lt)) refuse();
    const Value lesser = comparison->input(0);
    const Value greater = comparison->input(1);
    const bool is_descending = !are_left_and_right(lesser, greater);
    if (is_descending && !are_left_and_right(greater, lesser)) refuse();
    return {region_.applied(b_, {lesser}, tensors_).front(), is_descending};
  }

  Builder& b_;
  Computation region_;
  // Arguments for the region, which give both elements of a pair the same values.
  Values all_left_;
  Values all_right_;
  Values tensors_;
};

Items in_order(Builder& b, const Items& items, Value order, Int axis) {
  Values sorted;
  for (const Value x : parts_of(items)) sorted.push_back(take_along(b, x, order, axis));
  return grouped_like(items, sorted);
}

/// Stable sorts from the least significant key on, as in a radix sort.
Items sorted(Call& call, Items operands, Int axis) {
  Builder& b = call.b;
  Values parts = parts_of(operands);
  for (Value& x : parts) x = conformed(b, x, parts.front()->shape());
  operands = grouped_like(operands, parts);
  const std::vector<Key> keys = Comparator(call, operands).keys();
  Value order = nullptr;
  for (auto key = keys.rbegin(); key != keys.rend(); ++key) {
    const Value values = order ? take_along(b, key->values, order, axis) : key->values;
    const Value next = argsort_along(b, values, axis, key->is_descending);
    order = order ? take_along(b, order, next, axis) : next;
  }
  return in_order(b, operands, order, axis);
}

Items sort(Call& call) {
  return sorted(call, call.operands, checked_axis(call.integer("dimension", -1), call[0]->rank()));
}

Items largest(Call& call, Expr count) {
  Builder& b = call.b;
  const Value x = call[0];
  const Value order = top_k(b, is_float(x->dtype()) ? total_order_key(b, x) : x, count, -1, true).indices;
  return {take_along(b, x, order, -1), cast(b, order, DType::i32)};
}

// (operands..., initial values..., and the count if it is dynamic). The exact answer has any recall that is asked for.
Items approximate_top_k(Call& call, Expr count) {
  const Int axis = call.axis("reduction_dim", call[0]->rank());
  if (!call.flag("aggregate_to_topk")) fail("without 'aggregate_to_topk', its result depends on the device");
  if (call.size() < 2) fail("it needs an initial value for each operand");
  const Items all = sorted(call, part(call.operands, 0, call.size() / 2), axis);
  Values first;
  for (const Value x : parts_of(all)) first.push_back(slice(call.b, x, axis, 0, count));
  return grouped_like(all, first);
}

}  // namespace

Converters sorting_ops() {
  const auto fixed_top_k = [](Call& call) { return largest(call, call.integer("k")); };
  const auto last_operand = [](Call& call) { return call.sizes(call.size() - 1, 1).front(); };
  return {
      {"@ApproxTopK", {[](Call& call) { return approximate_top_k(call, call.integer("top_k")); }}},
      {"@mhlo.topk", {fixed_top_k}},
      {"@stablehlo.dynamic_approx_top_k", {[=](Call& call) { return approximate_top_k(call, last_operand(call)); }}},
      {"@stablehlo.dynamic_top_k", {[=](Call& call) { return largest(call, last_operand(call)); }}},
      {"chlo.top_k", {fixed_top_k}},
      {"stablehlo.sort", {sort, Converter::handled}},
  };
}

}  // namespace ferrule::stablehlo
