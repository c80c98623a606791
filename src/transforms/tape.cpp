#include "transforms/tape.hpp"

#include <algorithm>

#include "ops/blocks.hpp"
#include "ops/host.hpp"
#include "ops/rules.hpp"
#include "passes/passes.hpp"

namespace ferrule::transforms {
namespace {

// About an activation function and its bias. Storing and loading a value costs as much.
constexpr int max_recomputed_cost = 64;

bool passes_gradients(const Node& node) {
  if (node.is(op::branch) || node.is(op::loop)) return true;
  for (const Scalar step : {Scalar::floor, Scalar::ceil, Scalar::round, Scalar::bitcast}) {
    if (is_map(&node, step)) return false;
  }
  return contains(Domain::floats, node.dtype()) && !node.is(op::dropout_factors);
}

GradientRule rule_for(const Op* op) {
  static const GradientRules rules = joined(
      joined(joined(elementwise_rules(), movement_rules()), joined(reduction_rules(), product_rules())), host_rules());
  const auto found = std::ranges::find(rules, op, &GradientRules::value_type::first);
  return found == rules.end() ? nullptr : found->second;
}

bool is_full_size(Value value) {
  return value->uses_inputs && sym::estimate(viewed(value)->elements()) >= sym::estimate(value->elements());
}

}  // namespace

Tape::Tape(Builder& builder, const Values& sources)
    : b(builder),
      sources_(sources),
      is_source_(sources.begin(), sources.end()),
      first_id_(sources.empty() ? 0 : std::ranges::min(sources, {}, &Node::id)->id) {}

Tape::Facts& Tape::facts_of(Value value) {
  const auto known = [&](Value node) -> Facts& {
    return node->id < first_id_ ? before_sources_ = {.is_stored = true} : facts_[node->id - first_id_];
  };
  // Rules add nodes, and the decompositions among those are walked in their turn.
  while (first_id_ + std::ssize(facts_) < std::ssize(b.graph().nodes())) {
    const Node& node = b.graph().nodes()[first_id_ + facts_.size()];
    const std::span operands = std::span(node.inputs).subspan(node.is(op::straight_through) ? 1 : 0);
    const bool follows = std::ranges::any_of(operands, [&](Value input) { return known(input).is_active; });
    for (const Value input : node.inputs) known(input).is_stored |= !node.is(op::map) && !node.is(op::times_slope);
    facts_.push_back({is_source_.contains(&node) || (follows && passes_gradients(node)), !node.is(op::map)});
  }
  return known(value);
}

void Tape::add(Value to, const std::function<Value()>& cotangent) {
  if (!is_active(to)) return;
  const Value more = cotangent();
  ensure(more->type == to->type, "a cotangent differs in type from its value");
  Pending& pending = pending_[to->id];
  pending = {to, pending.whole ? ir::add(b, pending.whole, more) : more, std::move(pending.slices)};
}

void Tape::add_slice(Value to, Value piece, int axis, Expr start) {
  pending_[to->id].node = to;
  pending_[to->id].slices.push_back({piece, axis, start});
}

/// Slices that follow each other are joined, as those of Q, K and V are, so that each is written in its place.
Value Tape::total(const Pending& pending) {
  Value sum = pending.whole;
  std::vector<Slice> slices = pending.slices;
  std::ranges::stable_sort(slices, {}, [](const Slice& slice) { return sym::estimate(slice.start); });
  for (auto slice = slices.begin(); slice != slices.end();) {
    const int axis = slice->axis;
    Exprs before(pending.node->rank(), 0);
    Exprs after = before;
    before[axis] = slice->start;
    Expr end = slice->start;
    Values run;
    for (; slice != slices.end() && slice->axis == axis && slice->start == end; ++slice) {
      run.push_back(slice->piece);
      end += slice->piece->extent(axis);
    }
    after[axis] = pending.node->extent(axis) - end;
    const Value padded = pad(b, concat(b, run, axis), before, after);
    sum = sum ? ir::add(b, sum, padded) : padded;
  }
  return sum;
}

Value Tape::saved(Value value) {
  if ((value->is(op::layer_norm) || value->is(op::rms_norm)) && is_active(value))
    return normalized_again(*this, *value);
  std::map<int, Value> chain;
  std::set<Value> read;
  int cost = 0;
  for (Values next{value}; !next.empty() && cost <= max_recomputed_cost;) {
    const Value node = next.back();
    next.pop_back();
    if (!is_full_size(node)) continue;
    if (facts_of(node).is_stored) {
      read.insert(node);
    } else if (chain.emplace(node->id, node).second) {
      cost += info_of(node->get<Scalar>("op")).cost;
      next = joined(std::move(next), node->inputs);
    }
  }
  if (chain.empty() || read.size() != 1 || cost > max_recomputed_cost) return value;
  for (auto& [id, node] : chain) {
    Values operands = node->inputs;
    for (Value& operand : operands) operand = chain.contains(operand->id) ? chain[operand->id] : operand;
    node = recomputed(b, *node, operands);
  }
  return chain[value->id];
}

Values Tape::unwind() {
  std::map<Value, Value> found;
  // The latest node first, so each has heard from all its users.
  while (!pending_.empty()) {
    const Pending pending = std::move(pending_.extract(std::prev(pending_.end())).mapped());
    const Node& node = *pending.node;
    b.set_source(node.source);
    const Value cotangent = total(pending);
    if (is_source_.contains(&node)) {
      found[&node] = found.contains(&node) ? ir::add(b, found[&node], cotangent) : cotangent;
    } else if (node.is(op::result)) {
      results_[node.input(0)][node.get<Int>("position")] = cotangent;
      pending_[node.input(0)->id].node = node.input(0);
    } else if (const GradientRule rule = rule_for(node.op)) {
      rule(*this, node, cotangent);
    } else {
      if (!node.op->decompose) fail("{}: {} has no gradient", node.source, node.op->name);
      add(node.op->decompose(b, node), cotangent);
    }
  }
  Values cotangents;
  for (const Value source : sources_) cotangents.push_back(found[source]);
  return cotangents;
}

Value as_source(Builder& b, Value x) {
  return b.add(op::map, {x},
               {{"op", Scalar::cast}, {"dtype", x->dtype()}, {"unique", Int{std::ssize(b.graph().nodes())}}});
}

Value through_decomposition(Builder& b, const Node& node, std::size_t operand, Value cotangent) {
  Node alone = node;
  alone.inputs[operand] = as_source(b, node.input(operand));
  return pull_back(b, {node.op->decompose(b, alone)}, {cotangent}, {alone.input(operand)}).front();
}

Graph prepared(const Graph& graph, bool fuses_attention) {
  const Graph nested = with_subgraphs(graph, [](const Graph& inner) { return prepared(inner, false); });
  const Graph unlabelled = rewrite(
      nested, [](Builder&, const Node& old, const Values& inputs) { return old.is(op::block) ? inputs[0] : nullptr; });
  const Graph plain = passes::simplify(passes::expand_attention(unlabelled));
  if (!fuses_attention) return plain;
  return passes::recognize_attention(plain,
                                     {.fuses_attention = [](DType type, Int, Int) { return type == DType::f32; }});
}

Values pull_back(Builder& b, const Values& outputs, const Values& cotangents, const Values& sources) {
  Tape tape(b, sources);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (cotangents[i]) tape.add(b.local(outputs[i]), b.local(cotangents[i]));
  }
  return tape.unwind();
}

// The pull-back is linear in its cotangents, and the pull-back of that is the derivative itself. So forward mode needs
// no rules of its own, and the first pull-back is dead code once the second is built.
Values push_forward(Builder& b, const Values& outputs, const Values& sources, const Values& tangents) {
  Values probes;
  for (const Value output : outputs) probes.push_back(as_source(b, zeros_like(b, output)));
  const Values pulled = pull_back(b, outputs, probes, sources);
  Values reached;
  Values directions;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (!pulled[i]) continue;
    reached.push_back(pulled[i]);
    directions.push_back(tangents[i]);
  }
  Values derivatives = pull_back(b, reached, directions, probes);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!derivatives[i]) derivatives[i] = zeros_like(b, outputs[i]);
  }
  return derivatives;
}

}  // namespace ferrule::transforms
