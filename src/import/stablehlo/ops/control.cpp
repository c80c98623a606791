// Calls, branches and loops, and the annotations that change no value.
#include <set>

#include "import/stablehlo/known.hpp"
#include "import/stablehlo/ops/families.hpp"
#include "ops/host.hpp"

namespace ferrule::stablehlo {
namespace {

using namespace ir;

/// A composite is defined by its decomposition. That of a CHLO op is a long approximation of what may be one op here.
Items composite(Call& call) {
  const std::string_view name = call.word("name");
  const Converter* own = name.starts_with("chlo.") ? converter_for(name) : nullptr;
  const bool is_real = std::ranges::none_of(call.operands, is_complex);
  return own && is_real ? convert(*own, call) : call.call("decomposition", call.operands);
}

/// Checks what a region gives against `like`, and takes on its spelling of the sizes.
Values conformed_to(Builder& b, const Items& given, const Items& like) {
  if (!std::ranges::equal(given, like, {}, is_complex, is_complex)) fail("a region gives the wrong kinds of values");
  Values parts = parts_of(given);
  for (std::size_t i = 0; const Value model : parts_of(like)) {
    parts[i] = conformed(b, parts[i], model->shape());
    ++i;
  }
  return parts;
}

Value single(Builder& b, const Items& items, DType dtype) {
  if (items.size() != 1 || items[0].imaginary || items[0].real->dtype() != dtype)
    fail("its condition must be one {}", name_of(dtype));
  return conformed(b, items[0].real, {});
}

/// Runs region `position` of those from `first` to `last`, found by bisection.
Values one_of(const Call& call, Builder& b, Value position, Int first, Int last) {
  if (first == last) {
    const Items results = call.run(b, call.region(first), {});
    if (!std::ranges::equal(results, call.op.result_types, {}, is_complex, &TensorType::is_complex)) {
      fail("a region gives the wrong kinds of values");
    }
    return parts_of(results);
  }
  const auto middle = static_cast<int>((first + last) / 2);
  return branch(
      b, less_equal(b, position, middle), [&](Builder& inner) { return one_of(call, inner, position, first, middle); },
      [&](Builder& inner) { return one_of(call, inner, position, middle + 1, last); });
}

/// A position out of range means the last region.
Items chosen_region(Call& call, Value position) {
  Builder& b = call.b;
  const auto last = static_cast<int>(call.op.regions.size()) - 1;
  if (last < 0) fail("it has no regions");
  position = folded(b, where(b, between(b, position, 0, last), position, last));
  const auto known = uniform_value(position);
  const Values parts = one_of(call, b, position, known ? known->integer : 0, known ? known->integer : last);
  Items like;
  for (const TensorType& type : call.op.result_types) like.emplace_back(position, type.is_complex ? position : nullptr);
  return grouped_like(like, parts);
}

Items case_of(Call& call) { return chosen_region(call, single(call.b, call.operands, DType::i32)); }

Items if_of(Call& call) {
  if (call.op.regions.size() != 2) fail("it needs two regions");
  const Value is_false = map(call.b, Scalar::bit_not, {single(call.b, call.operands, DType::boolean)});
  return chosen_region(call, cast(call.b, is_false, DType::i32));
}

const Operation* producer_of(const stablehlo::Region& region, ValueId id) {
  const auto found = std::ranges::find(region.operations, ValueIds{id}, &Operation::results);
  return found == region.operations.end() ? nullptr : &*found;
}

/// StableHLO has only the while loop. One that counts, as `scan` and `fori_loop` do, is told from the others: it can be
/// unrolled, and needs no condition from the device. Values that never change are not carried, so weights stay
/// constants.
class While {
 public:
  explicit While(Call& call) : call_(call), condition_(call.region(0)), body_(call.region(1)) {
    const std::size_t count = call.operands.size();
    if (condition_.arguments.size() != count || body_.arguments.size() != count || body_.returned.size() != count)
      fail("its regions must take, and its body give, {} values", count);
    for (std::size_t i = 0; i < count; ++i) {
      if (body_.returned[i] != body_.arguments[i].id) changing_.push_back(i);
    }
  }

  Items convert() {
    Builder& b = call_.b;
    const Value starts = single(b, call_.run(b, condition_, call_.operands), DType::boolean);
    const std::optional<Counter> counter = find_counter();
    if (counter) std::erase(changing_, counter->position);
    const Items initial = changing_of(call_.operands);

    const auto step = [&](Builder& inner, Value iteration, const Values& carried) {
      Items arguments = with_changing(grouped_like(initial, carried));
      if (counter) arguments[counter->position] = counter_after(inner, *counter, iteration);
      const Items next = call_.run(inner, body_, arguments);
      const Values kept = conformed_to(inner, changing_of(next), initial);
      if (counter) return LoopStep{.carried = kept};
      const Items again = call_.run(inner, condition_, with_changing(grouped_like(initial, kept)));
      return LoopStep{single(inner, again, DType::boolean), kept};
    };
    const Values last =
        loop(b, counter ? counter->trips : nullptr, counter ? nullptr : starts, parts_of(initial), step);
    Items results = with_changing(grouped_like(initial, last));
    if (counter) results[counter->position] = counter_after(b, *counter, counter->trips);
    return results;
  }

 private:
  struct Counter {
    std::size_t position;
    Value trips;
  };

  Items changing_of(const Items& all) const {
    Items items;
    for (const std::size_t position : changing_) items.push_back(all[position]);
    return items;
  }

  Items with_changing(const Items& items) const {
    Items all = call_.operands;
    for (std::size_t i = 0; i < changing_.size(); ++i) all[changing_[i]] = items[i];
    return all;
  }

  Value counter_after(Builder& b, const Counter& counter, Value iterations) const {
    const Value start = call_[static_cast<Int>(counter.position)];
    const Value steps = cast(b, iterations, start->dtype());
    return is_number(start, 0) ? steps : add(b, start, steps);
  }

  /// Whether a value that the condition sees is the same in every iteration.
  bool is_invariant(ValueId id) const {
    std::set<ValueId> varying;
    for (const std::size_t position : changing_) varying.insert(condition_.arguments[position].id);
    for (const Operation& op : condition_.operations) {
      const auto varies = [&](ValueId operand) { return varying.contains(operand); };
      if (!op.regions.empty() || std::ranges::any_of(op.operands, varies))
        varying.insert(op.results.begin(), op.results.end());
    }
    return !varying.contains(id);
  }

  bool is_one(ValueId id) const {
    if (const Operation* op = producer_of(body_, id)) {
      const Attribute* given = op->name == "stablehlo.constant" ? find_attribute(op->attributes, "value") : nullptr;
      return given && given->elements && given->elements->size() == 1 && element(*given->elements, 0).integer == 1;
    }
    // Values are numbered in the order of the text, so these come from before the loop.
    return id < condition_.arguments.front().id && call_.value(id).real && is_number(call_.value(id).real, 1);
  }

  /// Matches `i < bound` with `i + 1`. The condition has been converted for the initial values.
  std::optional<Counter> find_counter() const {
    Builder& b = call_.b;
    const Operation* test = producer_of(condition_, condition_.returned.front());
    if (!test || test->name != "stablehlo.compare" || !is_invariant(test->operands[1])) return std::nullopt;
    const auto tested = std::ranges::find(condition_.arguments, test->operands[0], &Argument::id);
    if (tested == condition_.arguments.end() || find_attribute(test->attributes, "comparison_direction")->text != "LT")
      return std::nullopt;
    const auto position = static_cast<std::size_t>(tested - condition_.arguments.begin());
    const Operation* increment = producer_of(body_, body_.returned[position]);
    const Value start = call_.operands[position].real;
    if (!increment || increment->name != "stablehlo.add" || increment->operands.size() != 2 ||
        increment->operands[0] != body_.arguments[position].id || !is_one(increment->operands[1]) ||
        (start->dtype() != DType::i32 && start->dtype() != DType::i64) || start->rank() > 0) {
      return std::nullopt;
    }
    const Value bound = cast(b, call_.value(test->operands[1]).real, DType::i64);
    const Value first = cast(b, start, DType::i64);
    const Value trips = sub(b, maximum(b, bound, first), first);
    const std::optional<Expr> known = known_size(b, trips);
    return Counter{position, known ? index(b, {}, *known) : trips};
  }

  Call& call_;
  const stablehlo::Region& condition_;
  const stablehlo::Region& body_;
  std::vector<std::size_t> changing_;
};

/// The first sentences of JAX's message, with the sizes that its `{0}`, `{1}`... stand for.
std::string complaint_of(Call& call) {
  std::string message(call.word("error_message"));
  message = message.substr(0, message.find(". Using the following"));
  for (Int i = 1; i < call.size(); ++i) {
    const std::string place = fmt::format("{{{}}}", i - 1);
    const std::size_t found = message.find(place);
    if (found != std::string::npos) message.replace(found, place.size(), to_string(call.sizes(i, 1).front()));
  }
  return message;
}

Items shape_assertion(Call& call) {
  const Value condition = single(call.b, {call.item(0)}, DType::boolean);
  const std::optional<Expr> holds = known_size(call.b, condition);
  if (!holds) fail("its condition must follow from the sizes of the inputs");
  call.b.set_source("");
  call.b.require(*holds - 1, complaint_of(call));
  return {};
}

}  // namespace

Converters control_ops() {
  using enum Converter::OnComplex;
  const Converter unchanged{[](Call& call) { return call.operands; }, handled};
  return {
      {"@LayoutConstraint", unchanged},
      {"@Sharding", unchanged},
      {"@annotate_device_placement", unchanged},
      {"@shape_assertion", {shape_assertion}},
      {"@xla.sdy.FuncResultSharding", unchanged},
      {"func.call", {[](Call& call) { return call.call("callee", call.operands); }, handled}},
      {"sdy.sharding_constraint", unchanged},
      {"stablehlo.case", {case_of}},
      {"stablehlo.composite", {composite, handled}},
      {"stablehlo.if", {if_of}},
      {"stablehlo.optimization_barrier", unchanged},
      {"stablehlo.while", {[](Call& call) { return While(call).convert(); }, handled}},
  };
}

}  // namespace ferrule::stablehlo
