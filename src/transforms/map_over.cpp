// vmap. Most primitives count their axes from the back, so a new first axis passes straight through them.
#include <algorithm>

#include "ops/algorithms.hpp"
#include "ops/blocks.hpp"
#include "ops/decompose.hpp"
#include "ops/host.hpp"
#include "ops/rules.hpp"
#include "ops/training.hpp"
#include "transforms/transforms.hpp"

namespace ferrule::transforms {
namespace {

using MappedValues = std::vector<Mapped>;

class Mapper {
 public:
  Mapper(Builder& builder, Expr count) : b_(builder), count_(count) {}

  MappedValues run(const Graph& source, const MappedValues& arguments) {
    const Graph graph = decompose(source, {&op::softmax, &op::layer_norm, &op::rms_norm, &op::decode, &op::times_slope,
                                           &op::straight_through, &op::dropout_factors, &op::cross_entropy});
    b_.adopt_sizes_of(graph);
    MappedValues mapped(graph.nodes().size());
    for (std::size_t i = 0; const Value leaf : graph.arguments()) mapped[leaf->id] = arguments[i++];
    std::map<Value, MappedValues> results;
    for (const Node& node : graph.nodes()) {
      if (node.is(op::input)) continue;
      b_.set_source(node.source);
      MappedValues operands;
      for (const Value input : node.inputs) operands.push_back(mapped[input->id]);
      if (node.is(op::result) && results.contains(node.input(0))) {
        mapped[node.id] = results[node.input(0)].at(node.get<Int>("position"));
      } else if (std::ranges::none_of(operands, &Mapped::has_axis)) {
        mapped[node.id] = {b_.add(*node.op, values_of(operands), node.attributes)};
      } else if (node.is(op::branch) || node.is(op::loop)) {
        for (const Value each : node.is(op::loop) ? over_loop(node, operands) : over_branch(node, operands))
          results[&node].push_back({each, true});
      } else {
        mapped[node.id] = {over_node(node, operands), true};
      }
    }
    MappedValues found;
    for (const Value result : graph.results()) found.push_back(mapped[result->id]);
    return found;
  }

 private:
  static Values values_of(const MappedValues& list) {
    Values values;
    for (const Mapped& each : list) values.push_back(each.value);
    return values;
  }

  Values all_with_axis(Builder& b, const MappedValues& list) const {
    Values values;
    for (const Mapped& each : list) values.push_back(with_axis(b, each, count_));
    return values;
  }

  /// Expressions over `shape`, once it has the new axis.
  Exprs shifted(const Exprs& list, const Shape& shape) const {
    return sym::substitute(list, sym::at(coordinates_of(shape, 1)));
  }

  /// An index into an operand that has the new axis too.
  Exprs with_first(const Exprs& index, const Shape& shape) const {
    return joined({sym::coordinate(0, count_)}, shifted(index, shape));
  }

  Value over_node(const Node& node, const MappedValues& operands) {
    const Values all = all_with_axis(b_, operands);
    if (node.is(op::view)) {
      const View how = view_of(&node);
      return view(
          b_, all[0],
          {joined({count_}, how.shape), with_first(how.index, how.shape), shifted(how.guards, how.shape), how.fill,
           how.inverse ? std::optional(with_first(*how.inverse, node.input(0)->shape())) : std::nullopt});
    }
    if (node.is(op::concat)) return concat(b_, all, node.get<Int>("axis") + 1);
    if (node.is(op::contract)) return over_contract(node, all, operands[1]);
    if (node.is(op::gather) || node.is(op::scatter)) {
      const auto& shape = node.get<Exprs>("shape");
      const auto& extents = node.get<Exprs>("extents");
      const Values indices = part(all, std::ssize(all) - std::ssize(extents), std::ssize(all));
      const Exprs index = with_first(node.get<Exprs>("index"), shape);
      const auto* combine = node.find<Scalar>("op");
      if (node.is(op::scatter))
        return scatter(b_, all[0], all[1], indices, extents, index, combine ? std::optional(*combine) : std::nullopt);
      const bool is_shared = !operands[0].has_axis;
      return gather(b_, operands[0].value, indices, extents, joined({count_}, shape),
                    part(index, is_shared ? 1 : 0, std::ssize(index)));
    }
    if (node.is(op::host_call) || is_algorithm(node))
      fail("{}: vmap cannot map over a result whose size depends on the data", node.source);
    return b_.add(*node.op, all, node.attributes);
  }

  /// Shared weights make the new axis more rows of one product.
  Value over_contract(const Node& node, const Values& all, const Mapped& rhs) {
    const Int batch = node.get<Int>("batch_axes");
    if (!rhs.has_axis)
      return move_axis(b_, b_.add(op::contract, {move_axis(b_, all[0], 0, batch), rhs.value}, node.attributes), batch,
                       0);
    Attributes attributes = node.attributes;
    std::ranges::find(attributes, "batch_axes", &Attributes::value_type::first)->second = batch + 1;
    return b_.add(op::contract, all, attributes);
  }

  Values over_branch(const Node& node, const MappedValues& operands) {
    const Int split = 1 + std::ssize(node.get<Subgraph>("then")->inputs);
    const auto side = [&](const char* name, Int begin, Int end) {
      return [&, name, begin, end](Builder& b) {
        return all_with_axis(b, map_over(b, *node.get<Subgraph>(name), part(operands, begin, end), count_));
      };
    };
    const Region taken = side("then", 1, split);
    const Region skipped = side("else", split, std::ssize(operands));
    if (!operands[0].has_axis) return branch(b_, operands[0].value, taken, skipped);
    // Each set of arguments may go its own way, so both sides run.
    Values chosen = taken(b_);
    const Values others = skipped(b_);
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      if (chosen[i]->type != others[i]->type)
        fail("{}: vmap cannot map over the condition of a branch whose sides differ in shape", node.source);
      const Value condition = reshape(b_, operands[0].value, joined({count_}, Shape(chosen[i]->rank() - 1, 1)));
      chosen[i] = where(b_, condition, chosen[i], others[i]);
    }
    return chosen;
  }

  Values over_loop(const Node& node, const MappedValues& operands) {
    const Int carried = node.get<Int>("carried");
    const auto shared = [&](const Mapped& limit) {
      if (limit.has_axis) fail("{}: vmap cannot map over how often a loop runs", node.source);
      return limit.value->dtype() == DType::boolean && uniform_value(limit.value).value_or(Number{}).integer != 0
                 ? nullptr
                 : limit.value;
    };
    Values results =
        loop(b_, shared(operands[0]), shared(operands[1]), all_with_axis(b_, part(operands, 2, 2 + carried)),
             [&](Builder& inner, Value iteration, const Values& values) {
               MappedValues arguments = part(operands, 1, std::ssize(operands));
               arguments[0] = {iteration};
               for (Int i = 0; i < carried; ++i) arguments[i + 1] = {values[i], true};
               const MappedValues step = map_over(inner, *node.get<Subgraph>("body"), arguments, count_);
               return LoopStep{shared(step[0]), all_with_axis(inner, part(step, 1, 1 + carried)),
                               all_with_axis(inner, part(step, 1 + carried, std::ssize(step)))};
             });
    for (Value& collected : std::span(results).subspan(carried)) collected = move_axis(b_, collected, 1, 0);
    return results;
  }

  Builder& b_;
  const Expr count_;
};

}  // namespace

Value with_axis(Builder& b, const Mapped& x, Expr count) {
  if (x.has_axis) return x.value;
  return view(b, x.value, {.shape = joined({count}, x.value->shape()), .index = coordinates_of(x.value->shape(), 1)});
}

std::vector<Mapped> map_over(Builder& b, const Graph& graph, const std::vector<Mapped>& arguments, Expr count) {
  return Mapper(b, count).run(graph, arguments);
}

}  // namespace ferrule::transforms
