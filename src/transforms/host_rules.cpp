// Gradients of branches, loops and the Fourier transform. A region's values do not outlast it, so its gradient is a
// region that computes them again.
#include <algorithm>

#include "ops/host.hpp"
#include "ops/movement.hpp"
#include "ops/rules.hpp"
#include "ops/spectrum.hpp"
#include "transforms/tape.hpp"

namespace ferrule::transforms {
namespace {

/// Runs `region` in `b`, and gives the cotangents of the arguments at `wanted`. `given` has those of its outputs.
Values pull_through(Builder& b, const Graph& region, Values arguments, const Ints& wanted,
                    const std::map<Int, Value>& given) {
  Values sources;
  for (const Int position : wanted) sources.push_back(arguments[position] = as_source(b, arguments[position]));
  const Values outputs = inlined(b, region, arguments);
  Values cotangents(outputs.size());
  for (const auto& [position, g] : given) cotangents[position] = with_shape(b, g, outputs[position]->shape());
  Values found = pull_back(b, outputs, cotangents, sources);
  for (std::size_t i = 0; i < found.size(); ++i) found[i] = found[i] ? found[i] : zeros_like(b, sources[i]);
  return found;
}

void branch_rule(Tape& tape, const Node& node, Value /*unused*/) {
  const std::array regions{node.get<Subgraph>("then"), node.get<Subgraph>("else")};
  const std::array<Int, 3> starts{1, 1 + std::ssize(regions[0]->inputs), std::ssize(node.inputs)};
  std::array<Ints, 2> wanted;
  for (const int side : {0, 1}) {
    for (Int i = starts[side]; i < starts[side + 1]; ++i) {
      if (tape.is_active(node.input(i))) wanted[side].push_back(i - starts[side]);
    }
  }
  // Both sides give the cotangents of both sides' captures.
  const auto region_for = [&](int taken) {
    return [&, taken](Builder& b) {
      Values all;
      for (const int side : {0, 1}) {
        const Values captures = part(node.inputs, starts[side], starts[side + 1]);
        if (side == taken)
          all = joined(all, pull_through(b, *regions[side], captures, wanted[side], tape.results_of(&node)));
        for (const Int position : side == taken ? Ints{} : wanted[side])
          all.push_back(zeros_like(b, captures[position]));
      }
      return all;
    };
  };
  const Values cotangents = branch(tape.b, node.input(0), region_for(0), region_for(1));
  auto next = cotangents.begin();
  for (const int side : {0, 1}) {
    for (const Int position : wanted[side]) tape.add(node.input(starts[side] + position), *next++);
  }
}

/// What each iteration of a loop started with: its number, and the carried values.
Values history_of(Builder& b, const Node& node) {
  const Graph& body = *node.get<Subgraph>("body");
  const Int carried = node.get<Int>("carried");
  const auto unless_true = [](Value flag) {
    return uniform_value(flag).value_or(Number{}).integer != 0 ? nullptr : flag;
  };
  const Values results =
      loop(b, node.input(0), unless_true(node.input(1)), part(node.inputs, 2, 2 + carried),
           [&](Builder& inner, Value iteration, const Values& values) {
             const Values started = joined({iteration}, values);
             const Values step =
                 inlined(inner, body, joined(started, part(node.inputs, 2 + carried, std::ssize(node.inputs))));
             return LoopStep{unless_true(step[0]), part(step, 1, 1 + carried), started};
           });
  return part(results, carried, std::ssize(results));
}

// The loop runs again to record its carried values, and a second one walks them backwards. That one carries the
// cotangents of the carried values, and the sums of those of the captures.
void loop_rule(Tape& tape, const Node& node, Value /*unused*/) {
  Builder& b = tape.b;
  const Graph& body = *node.get<Subgraph>("body");
  const Int carried = node.get<Int>("carried");
  const std::map<Int, Value>& given = tape.results_of(&node);
  // Argument `i` of the body is operand `i + 1` of the loop, and result `i - 1`.
  Ints wanted;
  Values initial;
  for (Int i = 1; i < std::ssize(body.inputs); ++i) {
    const Value operand = node.input(i + 1);
    if (operand->type != body.inputs[i]->type)
      fail("{}: a loop whose carried values change shape has no gradient", node.source);
    if (i <= carried ? !contains(Domain::floats, operand->dtype()) : !tape.is_active(operand)) continue;
    wanted.push_back(i);
    initial.push_back(i <= carried && given.contains(i - 1) ? given.at(i - 1) : zeros_like(b, operand));
  }

  const Values history = history_of(b, node);
  const Value trips = index(b, {}, history[0]->extent(0));
  const Values finals = history[0]->extent(0) == 0
                            ? initial
                            : loop(b, trips, nullptr, initial, [&](Builder& inner, Value from_end, const Values& sums) {
                                const Value iteration = sub(inner, sub(inner, trips, 1), from_end);
                                Values arguments = part(node.inputs, 1, std::ssize(node.inputs));
                                for (Int i = 0; i <= carried; ++i)
                                  arguments[i] = i == 0 ? iteration : take(inner, history[i], iteration, 0);
                                std::map<Int, Value> cotangents;
                                for (std::size_t i = 0; i < wanted.size() && wanted[i] <= carried; ++i)
                                  cotangents[wanted[i]] = sums[i];
                                for (const auto& [position, g] : given) {
                                  if (position >= carried) cotangents[position + 1] = take(inner, g, iteration, 0);
                                }
                                Values next = pull_through(inner, body, arguments, wanted, cotangents);
                                for (std::size_t i = 0; i < wanted.size(); ++i) {
                                  if (wanted[i] > carried) next[i] = add(inner, sums[i], next[i]);
                                }
                                return LoopStep{.carried = next};
                              });
  for (std::size_t i = 0; i < wanted.size(); ++i) tape.add(node.input(wanted[i] + 1), finals[i]);
}

// The transform's adjoint is the unscaled inverse. Bins that were left out get no cotangent.
void fourier_rule(Tape& tape, const Node& node, Value g) {
  Builder& b = tape.b;
  const Value x = node.input(0);
  const int axis = transformed_axis(node);
  const Value all_bins = pad_axis(b, g, axis, 0, x->extent(axis) - g->extent(axis));
  tape.add(x, slice(b, fourier(b, all_bins, axis, node.get<Int>("inverse") == 0), -1, 0, x->extent(-1)));
}

}  // namespace

GradientRules host_rules() {
  return {{&op::branch, branch_rule}, {&op::loop, loop_rule}, {&op::fourier, fourier_rule}};
}

}  // namespace ferrule::transforms
