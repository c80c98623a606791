#include "graph/builder.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

#include "base/interrupt.hpp"

namespace ferrule::ir {
namespace {

// Constants up to this size are compared by content, and larger ones by address.
constexpr std::size_t compared_bytes = 256;

struct AttributeHash {
  std::size_t operator()(const Tensor& tensor) const {
    return tensor.bytes() <= compared_bytes ? (*this)(raw_bytes(tensor)) : (*this)(tensor.data());
  }
  std::size_t operator()(Expr e) const { return (*this)(e.identity()); }
  template <class T>
  std::size_t operator()(const std::vector<T>& list) const {
    std::size_t seed = list.size();
    for (const T& item : list) seed = seed * 1000003 + (*this)(item);
    return seed;
  }
  template <class T>
  std::size_t operator()(const T& value) const {
    return std::hash<T>{}(value);
  }
};

struct AttributeEqual {
  bool operator()(const Tensor& a, const Tensor& b) const {
    if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
    return a.bytes() <= compared_bytes ? raw_bytes(a) == raw_bytes(b) : a.data() == b.data();
  }
  bool operator()(double a, double b) const { return std::bit_cast<Int>(a) == std::bit_cast<Int>(b); }
  template <class A, class B>
  bool operator()(const A& a, const B& b) const {
    if constexpr (std::is_same_v<A, B>) return a == b;
    return false;
  }
};

std::size_t hash_of(const Node& node) {
  const AttributeHash hash;
  std::size_t seed = hash(node.inputs) * 31 + hash(node.op);
  for (const auto& [name, value] : node.attributes) seed = seed * 1000003 + std::visit(hash, value);
  return seed;
}

bool is_same(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs &&
         std::ranges::equal(a.attributes, b.attributes, [](const auto& x, const auto& y) {
           return x.first == y.first && std::visit(AttributeEqual{}, x.second, y.second);
         });
}

std::vector<bool> live_nodes(const Graph& graph) {
  std::vector<bool> is_live(graph.nodes().size());
  for (const Value value : joined(graph.results(), graph.inputs)) is_live[value->id] = true;
  for (const State& state : graph.states) is_live[state.current->id] = true;
  for (std::size_t id = is_live.size(); id-- > 0;) {
    // A step on the host may define a symbol that others use, without being their operand.
    if (graph.nodes()[id].op->is_external && graph.nodes()[id].uses_symbols) is_live[id] = true;
    if (!is_live[id]) continue;
    for (const Value input : graph.nodes()[id].inputs) is_live[input->id] = true;
  }
  return is_live;
}

constexpr std::string_view fresh_prefix = "size#";

/// One more than the number of the last fresh symbol in a graph.
std::size_t fresh_symbols_in(const Graph& graph) {
  std::size_t count = 0;
  for (const Node& node : graph.nodes()) {
    if (!node.op->is_external) continue;
    for (const sym::Atom* symbol : symbols_of(node)) {
      std::uint16_t number = 0;
      if (!symbol->name.starts_with(fresh_prefix)) continue;
      std::from_chars(symbol->name.data() + fresh_prefix.size(), symbol->name.data() + symbol->name.size(), number);
      count = std::max<std::size_t>(count, number + 1);
    }
    for (const auto& [name, value] : node.attributes) {
      if (const auto* inner = std::get_if<Subgraph>(&value)) count = std::max(count, fresh_symbols_in(**inner));
    }
  }
  return count;
}

Graph rebuild(const Graph& graph, const Rule& rule, const sym::Substitution& replacement = nullptr) {
  Builder builder(graph.name, graph.runs_once);
  for (const Requirement& requirement : graph.requirements) {
    builder.set_source(requirement.source);
    builder.require(replacement ? sym::substitute(requirement.nonnegative, replacement) : requirement.nonnegative,
                    requirement.message);
  }
  const std::vector<bool> is_live = live_nodes(graph);
  Values renamed(graph.nodes().size());
  for (const Node& old : graph.nodes()) {
    if (!is_live[old.id]) continue;
    Values inputs;
    for (const Value input : old.inputs) inputs.push_back(renamed[input->id]);
    builder.set_source(old.source);
    const Value value = rule ? rule(builder, old, inputs) : nullptr;
    renamed[old.id] = value ? value : builder.add(*old.op, inputs, old.attributes);
  }
  for (const Value input : graph.inputs) {
    if (renamed[input->id]->op == input->op) builder.declare_input(renamed[input->id]);
  }
  for (const Output& output : graph.outputs) builder.declare_output(output.name, renamed[output.value->id]);
  for (const State& state : graph.states) {
    builder.declare_state(renamed[state.current->id]);
    builder.set_next(renamed[state.current->id], renamed[state.next->id]);
  }
  return builder.graph();
}

}  // namespace

Builder::Builder(std::string name, bool runs_once) : nodes_(std::make_shared<std::deque<Node>>()) {
  graph_.name = std::move(name);
  graph_.runs_once = runs_once;
  graph_.storage = nodes_;
}

Builder::Builder(const Builder& enclosing, std::function<Value(Builder&, const Type&)> capture)
    : Builder(enclosing.graph_.name) {
  capture_ = std::move(capture);
  fresh_symbols_ = enclosing.fresh_symbols_;
  source_ = enclosing.source_;
}

Value Builder::local(Value value) {
  if (value->id < std::ssize(*nodes_) && &(*nodes_)[value->id] == value) return value;
  ensure(capture_ != nullptr || !value->uses_inputs, "a value belongs to another graph");
  const auto is_rebuilt = [](Value node) { return !node->uses_inputs; };
  // Chains can be longer than the stack is deep.
  for (Values pending{value}; !pending.empty();) {
    const Value next = pending.back();
    const auto missing = std::ranges::find_if(next->inputs, [&](Value input) { return !locals_.contains(input); });
    if (is_rebuilt(next) && missing != next->inputs.end()) {
      pending.push_back(*missing);
      continue;
    }
    pending.pop_back();
    if (locals_.contains(next)) continue;
    if (!is_rebuilt(next)) captures_.push_back(next);
    const Value here = is_rebuilt(next) ? add(*next->op, next->inputs, next->attributes) : capture_(*this, next->type);
    locals_.emplace(next, here);
  }
  return locals_.at(value);
}

Expr Builder::fresh_symbol() {
  return fresh_symbols_->emplace_back(sym::symbol(fmt::format("{}{}", fresh_prefix, fresh_symbols_->size())));
}

void Builder::adopt_sizes_of(const Graph& graph) {
  for (const auto& [nonnegative, message, source] : graph.requirements) {
    set_source(source);
    require(nonnegative, message);
  }
  reserve_fresh_symbols(fresh_symbols_in(graph));
}

void Builder::reserve_fresh_symbols(std::size_t count) {
  while (fresh_symbols_->size() < count) fresh_symbol();
}

Value Builder::add(const Op& op, Values inputs, Attributes attributes) {
  allow_interrupt();
  for (Value& input : inputs) input = local(input);
  Node node{.op = &op, .inputs = std::move(inputs), .attributes = std::move(attributes)};
  const std::size_t hash = hash_of(node);
  for (auto [entry, end] = known_.equal_range(hash); entry != end; ++entry) {
    if (is_same(*entry->second, node)) return entry->second;
  }
  node.type = op.infer(node);
  if (node.rank() > max_rank) fail("a tensor has {} axes, and the limit is {}", node.rank(), max_rank);
  for (const Expr& extent : node.shape()) {
    if (extent.range().high < 0) fail("{} has a negative size", to_string(node.type));
  }
  if (node.elements().range().low > Int{1} << 48) fail("{} is too large to exist", to_string(node.type));
  node.uses_inputs = op.is_external || node.find<Int>("in_every_run") ||
                     (graph_.runs_once && !node.find<Tensor>("value")) ||
                     std::ranges::any_of(node.inputs, &Node::uses_inputs);
  node.uses_symbols = std::ranges::any_of(node.inputs, &Node::uses_symbols) || !symbols_of(node).empty();
  node.source = source_;
  node.id = static_cast<int>(nodes_->size());
  return known_.emplace(hash, &nodes_->emplace_back(std::move(node)))->second;
}

void Builder::declare_input(Value input) {
  const auto has_name = [&](Value other) { return name_of(other) == name_of(input); };
  if (std::ranges::any_of(graph_.inputs, has_name) || std::ranges::any_of(graph_.states, has_name, &State::current)) {
    fail("two inputs or states are named '{}'", name_of(input));
  }
  graph_.inputs.push_back(input);
}

void Builder::declare_output(const std::string& name, Value value) {
  if (std::ranges::count(graph_.outputs, name, &Output::name) > 0) fail("two outputs are named '{}'", name);
  value = local(value);
  graph_.outputs.push_back({name, value});
}

void Builder::declare_state(Value input) {
  if (!fixed_sizes(input->shape())) {
    fail("the state '{}' needs a fixed shape, not {}", name_of(input), to_string(input->type));
  }
  declare_input(input);
  graph_.inputs.pop_back();
  graph_.states.push_back({input, input});
}

void Builder::set_next(Value state, Value next) {
  const auto found = std::ranges::find(graph_.states, state, &State::current);
  if (found == graph_.states.end()) fail("only a state can be updated");
  if (next->type != state->type) {
    fail("cannot update the state '{}', which is {}, with {}", name_of(state), to_string(state->type),
         to_string(next->type));
  }
  found->next = next;
}

void Builder::require(Expr nonnegative, const std::string& message) {
  if (nonnegative.range().high < 0) fail("{}", message);
  if (!sym::known_nonnegative(nonnegative) && required_.insert(nonnegative.identity()).second) {
    graph_.requirements.push_back({nonnegative, message, source_});
  }
}

Expr Builder::unify(Expr a, Expr b, const std::string& message) {
  if (a == b) return a;
  const std::string full = fmt::format("{}: {} is not {}", message, a, b);
  require(a - b, full);
  require(b - a, full);
  const auto size = [](Expr e) { return std::pair(sym::complexity(e), e.leaves().size()); };
  return size(b) < size(a) ? b : a;
}

Values declare_arguments_of(Builder& builder, const Graph& graph) {
  Values arguments;
  for (const Value leaf : graph.arguments()) {
    builder.set_source(leaf->source);
    arguments.push_back(builder.add(*leaf->op, {}, leaf->attributes));
    if (arguments.size() > graph.inputs.size()) {
      builder.declare_state(arguments.back());
    } else {
      builder.declare_input(arguments.back());
    }
  }
  return arguments;
}

Values inlined(Builder& builder, const Graph& graph, const Values& arguments, const Rule& rule) {
  builder.adopt_sizes_of(graph);
  Values copies(graph.nodes().size());
  for (std::size_t i = 0; const Value leaf : graph.arguments()) copies[leaf->id] = builder.local(arguments[i++]);
  for (const Node& node : graph.nodes()) {
    if (copies[node.id]) continue;
    Values inputs;
    for (const Value input : node.inputs) inputs.push_back(copies[input->id]);
    builder.set_source(node.source);
    const Value replacement = rule ? rule(builder, node, inputs) : nullptr;
    copies[node.id] = replacement ? replacement : builder.add(*node.op, inputs, node.attributes);
  }
  Values results;
  for (const Value result : graph.results()) results.push_back(copies[result->id]);
  return results;
}

Graph without_dead_nodes(const Graph& graph) {
  const std::vector<bool> is_live = live_nodes(graph);
  return std::ranges::count(is_live, false) == 0 ? graph : rebuild(graph, nullptr);
}

Graph rewrite(const Graph& graph, const Rule& rule) { return without_dead_nodes(rebuild(graph, rule)); }

Graph with_subgraphs(const Graph& graph, const std::function<Graph(const Graph&)>& change) {
  const auto is_subgraph = [](const auto& attribute) { return std::holds_alternative<Subgraph>(attribute.second); };
  const auto has_subgraph = [&](const Node& node) { return std::ranges::any_of(node.attributes, is_subgraph); };
  if (std::ranges::none_of(graph.nodes(), has_subgraph)) return graph;
  return rebuild(graph, [&](Builder& builder, const Node& old, const Values& inputs) {
    Attributes attributes = old.attributes;
    for (auto& [name, value] : attributes) {
      if (auto* inner = std::get_if<Subgraph>(&value)) *inner = std::make_shared<Graph>(change(**inner));
    }
    return builder.add(*old.op, inputs, std::move(attributes));
  });
}

Graph with_unused_as_outputs(Graph graph) {
  std::vector<bool> is_live = live_nodes(graph);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    // Composing views leaves dead ones behind, which are no work of the user's.
    if (!is_live[node->id] && node->uses_inputs && !node->op->is_external && node->op->name != "view") {
      graph.outputs.push_back({fmt::format("{}{}", unused_prefix, node->id), &*node});
      is_live[node->id] = true;
    }
    for (const Value input : node->inputs) is_live[input->id] = is_live[input->id] || is_live[node->id];
  }
  return graph;
}

Graph substitute(const Graph& graph, const sym::Substitution& replacement) {
  const auto rule = [&](Builder& builder, const Node& old, const Values& inputs) {
    Attributes attributes = old.attributes;
    for (auto& [name, value] : attributes) {
      if (auto* list = std::get_if<Exprs>(&value)) *list = sym::substitute(*list, replacement);
      if (auto* inner = std::get_if<Subgraph>(&value))
        *inner = std::make_shared<Graph>(substitute(**inner, replacement));
    }
    return builder.add(*old.op, inputs, std::move(attributes));
  };
  return rebuild(graph, rule, replacement);
}

}  // namespace ferrule::ir
