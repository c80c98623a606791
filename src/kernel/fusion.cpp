#include "kernel/fusion.hpp"

#include <algorithm>

#include "ops/algorithms.hpp"
#include "ops/blocks.hpp"
#include "ops/host.hpp"
#include "passes/layouts.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;

// What may be computed again wherever it is read: arithmetic on positions, on single numbers, and on operands that
// are this many times smaller, such as the parts of an attention mask.
constexpr double small_share = 16;
constexpr int max_repeated_cost = 8;
constexpr int max_repeated_scalar_cost = 40;
// From this cost on, an op counts as a long function.
constexpr int long_function_cost = 16;
// Keeps the coordinates of attention's logits apart from those of its result.
constexpr int first_logit_axis = 2 * max_rank;

struct Use {
  int group;
  Exprs position;
  double times;  ///< About how often it is read.
  /// If every element is read exactly once: the group's position for each.
  std::optional<Exprs> destination;
};

/// What can be told about a node from its operands alone.
struct Facts {
  int repeat_cost = 1000;
  bool follows_reduction = false;
  /// Attention's scores and the terms of a segment's sum are far too many.
  bool is_never_stored = false;
  /// If it is a little arithmetic on one operand that has fewer bytes, as a centred half or a mask's penalty is: the
  /// cost. Several readers had better share that operand.
  std::optional<int> widening_cost;
};

std::optional<int> widening_cost_of(const Node& node, const std::vector<Facts>& all) {
  constexpr int most_cost = 3;
  if (!node.is(op::map) || !is_float(node.dtype())) return std::nullopt;
  Values large = node.inputs;
  std::erase_if(large, [&](Value input) { return all[input->id].repeat_cost <= 1; });
  if (large.size() != 1) return std::nullopt;
  const DType narrow = large[0]->dtype();
  const bool widens = (is_float(narrow) || narrow == DType::boolean) && size_of(narrow) < size_of(node.dtype());
  const int cost =
      info_of(node.get<Scalar>("op")).cost + (widens ? 0 : all[large[0]->id].widening_cost.value_or(most_cost));
  return cost <= most_cost ? std::optional(cost) : std::nullopt;
}

std::vector<Facts> facts_of(const Graph& graph) {
  std::vector<Facts> all;
  for (const Node& node : graph.nodes()) {
    Facts facts{.follows_reduction = node.is(op::reduce),
                .is_never_stored = node.is(op::scores) || node.find<Int>("counts_terms")};
    if (node.is(op::gather) && node.inputs.size() > 1) facts.is_never_stored = all[node.input(1)->id].is_never_stored;
    if (node.is(op::index) || uniform_value(&node)) facts.repeat_cost = 0;
    if (node.is(op::map) || (node.is(op::view) && node.get<Exprs>("guards").empty())) {
      int cost = node.is(op::map) ? info_of(node.get<Scalar>("op")).cost : 0;
      for (const Value input : node.inputs) {
        const Facts& before = all[input->id];
        const bool is_small = node.is(op::view)
                                  ? sym::estimate(input->elements()) * small_share <= sym::estimate(node.elements())
                                  : input->op->is_external && input->elements() == 1;
        cost += is_small ? std::min(before.repeat_cost, 1) : before.repeat_cost;
        facts.follows_reduction |= before.follows_reduction && (node.is(op::map) || node.find<Exprs>("inverse"));
        facts.is_never_stored |= before.is_never_stored;
      }
      facts.repeat_cost = std::min(cost, 1000);
    }
    facts.widening_cost = widening_cost_of(node, all);
    all.push_back(facts);
  }
  return all;
}

bool is_long_function(const Node& node) {
  return node.is(op::map) && info_of(node.get<Scalar>("op")).cost >= long_function_cost;
}

bool is_heavy(const Node& node) { return passes::is_product(node) || node.is(op::attend); }

Exprs non_unit(const Exprs& list, Expr unit) {
  Exprs kept = list;
  std::erase(kept, unit);
  return kept;
}

Exprs extents_of(const Exprs& coordinates) {
  Exprs extents;
  for (const Expr& coordinate : coordinates) extents.push_back(coordinate.atom()->extent());
  return extents;
}

class Fuser {
 public:
  Fuser(const Graph& graph, const FusionRules& rules)
      : rules_(rules), facts_(facts_of(graph)), uses_(facts_.size()), why_(facts_.size(), Group().why) {
    fusion_.is_stored.resize(facts_.size());
    const Values results = graph.results();
    fusion_.is_written_directly.resize(results.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Value result = results[i];
      const bool is_kept_state = i >= graph.outputs.size() && graph.states[i - graph.outputs.size()].current == result;
      if (is_kept_state || (!result->is(op::input) && !result->is_static() && !fusion_.is_stored[result->id])) {
        fusion_.is_stored[result->id] = fusion_.is_written_directly[i] = true;
      } else {
        read(result, open({.value = result, .part = static_cast<int>(i)}));
      }
    }
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) visit(*node);
    std::ranges::reverse(fusion_.groups);
  }

  Fusion result() { return std::move(fusion_); }

 private:
  Use open(Group group) {
    const Exprs position = coordinates_of(group.value->shape());
    const double times = sym::estimate(group.value->elements());
    if (group.owner) group.why = why_[group.owner->id];
    fusion_.groups.push_back(std::move(group));
    operands_.emplace_back();
    return {static_cast<int>(fusion_.groups.size()) - 1, position, times, position};
  }

  void read(Value value, const Use& use) {
    // Ever more readers change nothing: two decide it, unless the value is cheap enough for all of them.
    std::vector<Use>& uses = uses_[value->id];
    const auto is_same = [&](const Use& other) { return other.group == use.group && other.position == use.position; };
    const auto found = std::find_if(uses.rbegin(), uses.rbegin() + std::min<Int>(std::ssize(uses), 8), is_same);
    if (found == uses.rbegin() + std::min<Int>(std::ssize(uses), 8)) return uses.push_back(use);
    if (!use.destination) found->destination.reset();
  }

  /// For what is read at positions that are guarded, computed from data, or streamed.
  void read_from_memory(Value value, std::string_view reason) {
    if (!fusion_.is_stored[value->id]) why_[value->id] = {reason};
    fusion_.is_stored[value->id] = true;
  }

  /// What a group reads once it computes `node` too.
  std::set<Value> operands_with(const Node& node, int group) const {
    std::set<Value> operands = operands_[group];
    operands.erase(&node);
    for (const Value input : node.inputs) {
      if (rules_.counts_numbers || !uniform_value(input)) operands.insert(viewed(input));
    }
    return operands;
  }

  bool join_reduction(const Node& node, const Use& use) {
    Group& group = fusion_.groups[use.group];
    const Exprs reduced = non_unit(part(node.input(0)->shape(), node.rank(), node.input(0)->rank()), 1);
    const auto is_unused = [&](Expr along) {
      return std::ranges::none_of(use.position, [&](Expr e) { return e.depends_on(along); });
    };
    const Exprs axes = non_unit(coordinates_of(group.value->shape()), 0);
    Exprs inner;
    std::ranges::copy_if(axes, std::back_inserter(inner), is_unused);
    inner = group.inner.value_or(inner.empty() ? coordinates_of(reduced, group.value->rank()) : inner);
    Exprs outer = axes;
    std::erase_if(outer, [&](Expr along) { return std::ranges::count(inner, along) > 0; });
    if (extents_of(inner) != reduced || !std::ranges::all_of(inner, is_unused) ||
        sym::estimate(sym::product(extents_of(outer))) > sym::estimate(node.elements())) {
      return false;
    }
    group.inner = inner;
    return true;
  }

  /// A scan's reader becomes its epilogue if it walks the scanned axis forwards, as an axis of its own.
  bool join_scan(const Node& node, const Use& use) {
    Group& group = fusion_.groups[use.group];
    const Expr along = use.position.back();
    const auto moves = [&](Expr e) { return e.depends_on(along); };
    const Exprs axes = non_unit(coordinates_of(group.value->shape()), 0);
    if (group.is_closed || group.inner || !use.destination || std::ranges::count(axes, along) == 0 ||
        along.atom()->extent() != node.extent(-1) || std::ranges::count_if(use.position, moves) > 1) {
      return false;
    }
    group.inner = Exprs{along};
    group.is_closed = true;
    return true;
  }

  /// Makes the node part of its reader's group, or says why it cannot be.
  std::optional<Boundary> absorb(const Node& node, const Use& use) {
    Group& group = fusion_.groups[use.group];
    if (node.is(op::map) || node.is(op::gather)) {
      // What follows a reduction is read along the whole row, but computed once for it.
      if (use.times <= sym::estimate(node.elements()) || (facts_[node.id].follows_reduction && !group.is_closed))
        return std::nullopt;
      const bool is_little_work = node.is(op::map) && !group.is_closed && !group.inner &&
                                  group.value->elements().constant() && !facts_[node.id].follows_reduction &&
                                  use.times * info_of(node.get<Scalar>("op")).cost <= rules_.max_repeated_work;
      return is_little_work ? std::nullopt : std::optional(Boundary{"each of its elements is read many times"});
    }
    if (node.is(op::cumulative))
      return join_scan(node, use) ? std::nullopt : std::optional(Boundary{"its reader walks other axes"});
    if (!node.is(op::reduce) && !is_heavy(node)) return Boundary{"it is a copy, or an op that writes its own buffer"};
    if (group.is_closed) return Boundary{"its reader has another dominant op"};
    if (node.is(op::reduce))
      return join_reduction(node, use) ? std::nullopt : std::optional(Boundary{"its reader walks other axes"});
    if (group.inner) return Boundary{"a reduction reads it"};
    if (!use.destination) {
      if (use.times >= sym::estimate(node.elements())) return Boundary{"it is not read one to one"};
      return Boundary{"only part of the product is read, so it can take no epilogue",
                      "slice the operands of the product, not its result"};
    }
    group.heavy = &node;
    group.destination = *use.destination;
    group.is_closed = true;
    return std::nullopt;
  }

  std::optional<Boundary> kept_apart(const Node& node) const {
    return rules_.keeps_apart && !node.is_static() && !node.inputs.empty() ? rules_.keeps_apart(node) : std::nullopt;
  }

  std::optional<Boundary> try_to_fuse(const Node& node, const std::vector<Use>& uses) {
    if (const auto boundary = kept_apart(node)) return boundary;
    if (uses.size() > 1 || node.is_static()) return Boundary{"it is read in several places"};
    const int group = uses.front().group;
    if (fusion_.groups[group].size >= rules_.max_steps)
      return Boundary{"its reader's kernel has reached its most steps", "raise fusion_opts.max_steps"};
    if (is_long_function(node) && fusion_.groups[group].long_functions >= FusionRules::max_long_functions)
      return Boundary{"its reader's kernel would take too long to compile"};
    if (std::ssize(operands_with(node, group)) > rules_.max_inputs)
      return Boundary{"its reader's kernel has reached its most inputs", "raise fusion_opts.max_inputs"};
    return absorb(node, uses.front());
  }

  void read_operands(const Node& node, const Use& use) {
    Group& group = fusion_.groups[use.group];
    if (node.is(op::view)) {
      const View how = view_of(&node);
      if (!how.guards.empty()) return read_from_memory(node.input(0), "it is read with padding");
      Use through{use.group, sym::substitute(how.index, sym::at(use.position)), use.times};
      if (is_too_intricate(through.position) && !facts_[node.id].is_never_stored)
        return read_from_memory(node.input(0), "the views that read it make too long an index");
      if (use.destination && how.inverse) {
        through.destination = sym::substitute(*use.destination, sym::at(*how.inverse));
        if (is_too_intricate(*through.destination)) through.destination.reset();
      }
      return read(node.input(0), through);
    }
    ++group.size;
    if (is_long_function(node)) ++group.long_functions;
    operands_[use.group] = operands_with(node, use.group);
    if (node.is(op::reduce)) {
      return read(node.input(0), {use.group, reduced_position(node, use.position, group.inner.value_or(Exprs{})),
                                  sym::estimate(node.input(0)->elements())});
    }
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value input = node.input(i);
      if (node.is(op::attend) && i == 0) {
        read(input, {use.group, coordinates_of(input->shape(), first_logit_axis), sym::estimate(input->elements())});
      } else if (passes::is_indexed(input) || input->is(op::scaled_codes)) {
        for (const Value lookup : input->is(op::scaled_codes) ? input->inputs : Values{input}) {
          for (const Value each : lookup->inputs) read_from_memory(viewed(each), "a product reads it");
        }
      } else if (is_heavy(node) || node.is(op::scores) || (node.is(op::gather) && i == 0)) {
        read_from_memory(viewed(input), node.is(op::gather) ? "a gather reads it" : "a product reads it");
      } else {
        read(input, use);
      }
    }
  }

  void open_host_step(const Node& node) {
    open({&node, &node});
    for (int i = static_cast<int>(node.inputs.size()); i-- > 0;) {
      if (const Value stored = stored_operand(node, i)) read_from_memory(stored, "a call, a branch or a loop reads it");
      // As with a scatter's data, the first value is written to the buffer that the loop then updates.
      if (is_carried_in_place(node, i)) read(node.input(i), open({.owner = &node, .value = node.input(i), .part = i}));
    }
  }

  void store(const Node& node) {
    fusion_.is_stored[node.id] = true;
    if (node.is(op::input) || node.is(op::result) || node.is_static()) return;
    if (node.op->is_external) return open_host_step(node);
    if (is_algorithm(node)) {
      const int group = open({.owner = &node, .value = &node, .is_closed = true}).group;
      for (const Value input : node.inputs)
        read(input, {group, coordinates_of(input->shape()), sym::estimate(input->elements())});
      return;
    }
    if (node.is(op::concat)) {
      const Exprs starts = piece_starts(node);
      for (int i = static_cast<int>(node.inputs.size()); i-- > 0;)
        read(node.input(i), open({.owner = &node, .value = node.input(i), .part = i, .start = starts[i]}));
      return;
    }
    if (node.is(op::scatter)) {
      // Moving rows within a tensor can then be done in place.
      if (const Value moved = viewed(node.input(1)); moved->is(op::gather) && moved->input(0) == node.input(0))
        read_from_memory(moved, "it is scattered into what it was gathered from");
      const Use use =
          open({.owner = &node, .value = node.input(1), .part = 1, .is_closed = node.find<Scalar>("op") != nullptr});
      for (const Value input : std::span(node.inputs).subspan(1)) read(input, use);
      return read(node.input(0), open({&node, node.input(0), 0}));
    }
    const Use use = open({&node, &node});
    if (node.is(op::cumulative)) {
      fusion_.groups.back().inner = non_unit({use.position.back()}, 0);
      fusion_.groups.back().is_closed = true;
    } else if (node.is(op::reduce) || is_heavy(node)) {
      ensure(!absorb(node, use), "a kernel cannot hold its own root");
    }
    read_operands(node, use);
  }

  void visit(const Node& node) {
    const std::vector<Use> uses = std::move(uses_[node.id]);
    const Facts& facts = facts_[node.id];
    const bool is_repeatable =
        node.find<Int>("recomputed") || (uses.size() > 1 && facts.widening_cost) ||
        facts.repeat_cost <= (node.elements() == 1 ? max_repeated_scalar_cost : max_repeated_cost);
    const bool must_store = fusion_.is_stored[node.id] || node.op->is_external;
    if (node.is(op::view)) {
      // Readers look through a view even if it is stored.
      for (const Use& use : uses) read_operands(node, use);
      if (must_store) store(node);
    } else if (must_store) {
      store(node);
    } else if (facts.is_never_stored || uses.empty() || (is_repeatable && !kept_apart(node))) {
      for (const Use& use : uses) read_operands(node, use);
    } else if (const auto boundary = try_to_fuse(node, uses)) {
      why_[node.id] = *boundary;
      store(node);
    } else {
      read_operands(node, uses.front());
    }
  }

  const FusionRules& rules_;
  std::vector<Facts> facts_;
  std::vector<std::vector<Use>> uses_;
  std::vector<Boundary> why_;
  std::vector<std::set<Value>> operands_;  ///< For each group.
  Fusion fusion_;
};

}  // namespace

Value stored_operand(const Node& host_step, std::size_t position) {
  const Value operand = host_step.input(position);
  if (is_carried_in_place(host_step, position) || (controls_flow(host_step, position) && known_integer(operand)))
    return nullptr;
  // A reshape of what is row-major already needs no copy.
  const Value source = viewed(operand);
  const View how = view_of(operand);
  const bool is_reshape = how.guards.empty() && source->elements() == operand->elements() &&
                          flatten(how.index, source->shape()) == flatten(coordinates_of(how.shape), how.shape);
  return source->op->is_external && is_reshape ? source : operand;
}

Exprs reduced_position(const Node& reduction, Exprs position, const Exprs& inner) {
  auto next = inner.begin();
  const Shape& shape = reduction.input(0)->shape();
  while (position.size() < shape.size()) position.push_back(shape[position.size()] == 1 ? 0 : *next++);
  return position;
}

Fusion fuse(const Graph& graph, const FusionRules& rules) { return Fuser(graph, rules).result(); }

}  // namespace ferrule::lir
