// If, Loop and Scan. What is known at import becomes straight-line code, and the rest becomes a step on the host.
#include <algorithm>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// Only tensors can cross into or out of a region that the host runs.
struct NotTensors : ModelError {
  using ModelError::ModelError;
};

bool is_numeric_tensor(const Item& item) { return item.value && !item.holds_strings; }

Values tensors_of(const Items& items) {
  Values values;
  for (const Item& item : items) {
    if (!is_numeric_tensor(item))
      fail<NotTensors>("strings, a sequence, a map or an empty optional stand where a tensor of numbers is needed");
    values.push_back(item.value);
  }
  return values;
}

Items items_of(const Values& values) { return {values.begin(), values.end()}; }

Items items_from(const Call& call, std::size_t first) {
  Items items;
  for (std::size_t i = first; i < call.input_count(); ++i) items.push_back(call.item(i));
  return items;
}

std::optional<Int> known_number(Call& call, Value x) {
  const auto known = call.known_integers(reshape(call.b, x, {}));
  return known ? known->front().constant() : std::nullopt;
}

Int decided_number(Call& call, Value x) {
  const auto known = known_number(call, x);
  return known ? *known : call.fixed_integers(x).front();
}

Item convert_if(Call& call) {
  const GraphProto& taken = call.graph("then_branch");
  const GraphProto& skipped = call.graph("else_branch");
  const auto one_side = [&] {
    return call.set_all(call.call_graph(call.b, decided_number(call, call.input(0)) != 0 ? taken : skipped, {}));
  };
  if (known_number(call, call.input(0))) return one_side();
  try {
    return call.set_all(items_of(branch(
        call.b, call.input(0), [&](Builder& b) { return tensors_of(call.call_graph(b, taken, {})); },
        [&](Builder& b) { return tensors_of(call.call_graph(b, skipped, {})); })));
  } catch (const RankMismatch&) {
    return one_side();
  } catch (const NotTensors&) {
    return one_side();
  }
}

class Loop {
 public:
  explicit Loop(Call& call) : call_(call), body_(call.graph("body")), initial_(items_from(call, 2)) {
    if (body_.outputs.size() <= initial_.size())
      fail("its body gives {} outputs, which is too few", body_.outputs.size());
  }

  Items convert() {
    if (std::ranges::all_of(initial_, is_numeric_tensor)) {
      const Int trips = call_.has(0) ? known_number(call_, call_.input(0)).value_or(0) : 0;
      const auto results = call_.unrolls(trips) ? unrolled(trips, false) : std::nullopt;
      return results ? *results : on_host();
    }
    // Sequences exist only at import, so a loop that carries one is unrolled however long it is.
    const auto results = unrolled(call_.has(0) ? decided_number(call_, call_.input(0)) : INT64_MAX, true);
    if (!results) fail("a loop that carries a sequence and collects tensors must run at least once");
    return *results;
  }

 private:
  /// With a trip count and no condition it is a `for` loop, and the body's condition is ignored.
  bool heeds_condition() const { return call_.has(1) || !call_.has(0); }

  Items arguments(Builder& b, Value iteration, const Items& carried) const {
    return joined({iteration, scalar(b, 1, DType::boolean)}, carried);
  }

  /// Nothing if a condition is not known and need not be, or if there is no iteration to collect from.
  std::optional<Items> unrolled(Int trips, bool must_succeed) {
    Builder& b = call_.b;
    Items results = initial_;
    std::vector<Items> collected(body_.outputs.size() - 1 - initial_.size());
    Value condition = call_.optional(1);
    for (Int i = 0; i < trips; ++i) {
      if (condition) {
        const auto known = must_succeed ? decided_number(call_, condition) : known_number(call_, condition);
        if (!known) return std::nullopt;
        if (*known == 0) break;
      }
      const Items step = call_.call_graph(b, body_, arguments(b, number(b, i), results));
      if (heeds_condition()) condition = tensors_of({step[0]}).front();
      results = part(step, 1, 1 + std::ssize(results));
      for (std::size_t j = 0; j < collected.size(); ++j) collected[j].push_back(step[1 + results.size() + j]);
    }
    for (const Items& pieces : collected) {
      if (pieces.empty()) return std::nullopt;
      results.emplace_back(stack(b, tensors_of(pieces), 0));
    }
    return results;
  }

  Items on_host() {
    const auto unless_true = [&](Builder& b, Value condition) {
      return condition && call_.known_integers(reshape(b, condition, {})) != Exprs{1} ? condition : nullptr;
    };
    const auto step = [&](Builder& b, Value iteration, const Values& carried) -> LoopStep {
      const Values results =
          tensors_of(call_.call_loop_body(b, body_, arguments(b, iteration, items_of(carried)), iteration));
      const Int split = 1 + std::ssize(carried);
      return {heeds_condition() ? unless_true(b, results[0]) : nullptr, part(results, 1, split),
              part(results, split, std::ssize(results))};
    };
    return items_of(
        loop(call_.b, call_.optional(0), unless_true(call_.b, call_.optional(1)), tensors_of(initial_), step));
  }

  Call& call_;
  const GraphProto& body_;
  Items initial_;
};

Ints per_scanned(Call& call, Text name, Int count) {
  const Ints list = call.integers(name, Ints(count, 0));
  if (std::ssize(list) != count) fail("the attribute '{}' has {} entries, and needs {}", name, list.size(), count);
  return list;
}

/// `operands` are the states, then the scanned inputs. `length` may cut those short.
Values scan(Call& call, Builder& outer, const Values& operands, std::optional<Expr> length = std::nullopt) {
  const GraphProto& body = call.graph("body");
  const Int inputs = count_attribute(call, "num_scan_inputs");
  const Int states = std::ssize(operands) - inputs;
  const Int outputs = std::ssize(body.outputs) - states;
  if (states < 0 || outputs < 0) fail("num_scan_inputs does not fit the inputs and the body");
  const Ints input_axes = per_scanned(call, "scan_input_axes", inputs);
  const Ints input_directions = per_scanned(call, call.opset < 9 ? "directions" : "scan_input_directions", inputs);
  const Ints output_axes = per_scanned(call, "scan_output_axes", outputs);
  const Ints output_directions = per_scanned(call, "scan_output_directions", outputs);
  Values scanned;
  for (Int i = 0; i < inputs; ++i) {
    Value x = move_axis(outer, operands[states + i], input_axes[i], 0);
    if (length) x = slice(outer, x, 0, 0, *length);
    scanned.push_back(input_directions[i] != 0 ? flip(outer, x, 0) : x);
    outer.unify(x->extent(0), scanned[0]->extent(0), "the scanned inputs must have one length");
  }
  const auto step = [&](Builder& b, Value iteration, const Values& carried) -> LoopStep {
    Items arguments = items_of(carried);
    for (const Value x : scanned) arguments.emplace_back(pick(b, x, 0, iteration));
    const Values results = tensors_of(call.call_loop_body(b, body, arguments, iteration));
    return {.carried = part(results, 0, states), .collected = part(results, states, states + outputs)};
  };
  Values results = repeat(call, outer, scanned[0]->extent(0), part(operands, 0, states), step);
  for (Int i = 0; i < outputs; ++i) {
    Value& y = results[states + i];
    y = move_axis(outer, output_directions[i] != 0 ? flip(outer, y, 0) : y, 0, output_axes[i]);
  }
  return results;
}

/// At opset 8, everything has a batch axis first, and each row may have its own length.
Item batched_scan(Call& call) {
  const Values operands = tensors_of(items_from(call, 1));
  if (operands.empty() || operands.back()->rank() < 2) fail("a scanned input needs a batch axis and a sequence axis");
  const auto scan_row = [&](Builder& b, Value row, const Values&) -> LoopStep {
    Values own;
    for (const Value x : operands) own.push_back(pick(b, x, 0, row));
    if (!call.has(0)) return {.collected = scan(call, b, own)};
    const Expr length = read_sizes(b, pick(b, call.input(0), 0, row)).front();
    Values results = scan(call, b, own, length);
    for (std::size_t i = own.size() - call.integer("num_scan_inputs"); i < results.size(); ++i) {
      results[i] = pad_axis(b, results[i], 0, 0, operands.back()->extent(1) - results[i]->extent(0));
    }
    return {.collected = results};
  };
  return call.set_all(items_of(repeat(call, call.b, operands.back()->extent(0), {}, scan_row)));
}

Item convert_scan(Call& call) {
  return call.opset < 9 ? batched_scan(call) : call.set_all(items_of(scan(call, call.b, call.inputs())));
}

}  // namespace

OpRows control_ops() {
  return {
      {"If", convert_if},
      {"Loop", [](Call& call) { return call.set_all(Loop(call).convert()); }},
      {"Scan", convert_scan},
  };
}

}  // namespace ferrule::onnx
