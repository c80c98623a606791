#include "kernel/tasks_of.hpp"

#include <algorithm>
#include <set>

#include "kernel/body.hpp"
#include "ops/host.hpp"
#include "passes/layouts.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;

/// An update that nothing reads can wait until the old value has had all its readers, and then be made in place.
void postpone_state_updates(const Graph& graph, Fusion& fusion) {
  if (graph.states.empty()) return;
  const std::vector<Values> users = users_of(graph);
  const Values results = graph.results();
  // A call, a branch or a loop may fail, and should then find the states as they were.
  const bool may_stop_early = std::ranges::any_of(fusion.groups, &Group::is_host_step);
  std::set<Value> waiting;
  for (const auto& [current, next] : graph.states) {
    // Waiting keeps operands alive, so an update that is the only reader, as a gradient's is, does not.
    Value reader = current;
    while (reader != next && !users[reader->id].empty() &&
           std::ranges::count(users[reader->id], users[reader->id].front()) == std::ssize(users[reader->id]))
      reader = users[reader->id].front();
    const bool has_other_readers = reader != next && !users[current->id].empty();
    const bool can_wait = users[next->id].empty() && std::ranges::count(results, next) == 1;
    if (can_wait && (has_other_readers || may_stop_early)) waiting.insert(next);
  }
  std::ranges::stable_partition(fusion.groups, [&](const Group& group) { return !waiting.contains(group.owner); });
}

class TaskBuilder {
 public:
  TaskBuilder(const Graph& graph, const Fusion& fusion, const passes::Traits& traits, const Choices& choices)
      : graph_(graph),
        fusion_(fusion),
        layouts_(passes::choose_layouts(graph, traits)),
        storage_(choices.storage_types ? choices.storage_types(graph) : std::vector<DType>()),
        places_(layouts_.size()) {
    for (const Node& node : graph.nodes()) {
      for (const Value input : node.inputs) {
        if ((input->is(op::branch) || input->is(op::loop)) && !node.is(op::result))
          fail("a {} is used other than through its results", input->op->name);
      }
      if (node.is(op::result) && !results_.emplace(std::pair(node.input(0), node.get<Int>("position")), &node).second)
        fail("a result of a {} is declared with two types", node.input(0)->op->name);
    }
  }

  GraphTasks build() {
    list_.inputs = ports_of(graph_.inputs);
    for (const auto& [name, value] : graph_.outputs) list_.outputs.push_back({name, value->type});
    const std::vector<Place> results = place_boundary();
    const Memory memory{fusion_.is_stored, list_.buffers, [this](Value value) { return place_of(value); }};
    for (const Group& group : fusion_.groups) {
      if (group.is_host_step()) {
        list_.tasks.push_back(host_task(group));
      } else if (group.value->elements() != 0) {
        list_.tasks.push_back(build_kernel(group, group.owner ? target_of(group) : results[group.part], memory));
      }
    }
    // States are overwritten last, once nothing needs their old values.
    for (std::size_t i = 0; i < graph_.states.size(); ++i) {
      const auto& [current, next] = graph_.states[i];
      if (current != next) list_.tasks.push_back(state_copy(results[graph_.outputs.size() + i], current));
    }
    return {std::move(list_), std::move(constants_)};
  }

 private:
  Place add_buffer(Buffer::Kind kind, std::size_t position, Value value, DType dtype, int innermost) {
    list_.buffers.push_back({kind, static_cast<int>(position), dtype, value->elements()});
    return {static_cast<int>(list_.buffers.size()) - 1, innermost};
  }

  Place add_row_major(Buffer::Kind kind, std::size_t position, Value value) {
    return add_buffer(kind, position, value, value->dtype(), std::max(value->rank() - 1, 0));
  }

  /// Gives the place of each result.
  std::vector<Place> place_boundary() {
    for (std::size_t i = 0; const Value input : graph_.inputs)
      places_[input->id] = add_row_major(Buffer::Kind::input, i++, input);
    for (std::size_t i = 0; const State& state : graph_.states)
      places_[state.current->id] = add_row_major(Buffer::Kind::state, i++, state.current);
    std::vector<Place> places;
    for (const Value result : graph_.results()) {
      const std::size_t i = places.size();
      const bool is_output = i < graph_.outputs.size();
      places.push_back(add_row_major(is_output ? Buffer::Kind::output : Buffer::Kind::temporary, i, result));
      if (fusion_.is_written_directly[i] && !result->is(op::input)) places_[result->id] = places.back();
    }
    return places;
  }

  Place place_of(Value value) {
    std::optional<Place>& place = places_[value->id];
    if (place) return *place;
    const auto& [innermost, storage] = layouts_[value->id];
    const DType dtype = storage.value_or(storage_.empty() ? value->dtype() : storage_[value->id]);
    const auto kind = value->is_static() ? Buffer::Kind::constant : Buffer::Kind::temporary;
    place = add_buffer(kind, constants_.size(), value, dtype, innermost);
    if (value->is_static()) constants_.push_back({value, dtype});
    return *place;
  }

  /// Null if nothing uses it.
  Value result_of(Value host_step, Int position) const {
    if (host_step->is(op::host_call)) return host_step;
    const auto found = results_.find({host_step, position});
    return found == results_.end() ? nullptr : found->second;
  }

  /// Where a loop keeps a value that it carries in place.
  Place carried_place(Value loop, Int position) {
    const Value first = loop->input(first_carried_operand + position);
    if (const Value last = result_of(loop, position); last && last->type == first->type) return place_of(last);
    const std::pair key(loop, position);
    if (!unread_carried_.contains(key)) unread_carried_.emplace(key, add_row_major(Buffer::Kind::temporary, 0, first));
    return unread_carried_.at(key);
  }

  Place target_of(const Group& group) {
    return group.owner->is(op::loop) ? carried_place(group.owner, group.part - first_carried_operand)
                                     : place_of(group.owner);
  }

  Task host_task(const Group& group) {
    const Node& node = *group.owner;
    Task task{.host_step = HostStep{&node}, .sources = {node.source}, .groups = {&group}};
    HostStep& step = *task.host_step;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Value stored = stored_operand(node, i);
      step.operands.push_back(stored ? task.slot_of(place_of(stored).buffer, list_.buffers) : HostStep::none);
    }
    for (Int position = 0; position < result_count(node); ++position) {
      const Value result = result_of(&node, position);
      std::optional<Place> place;
      if (is_carried_in_place(node, first_carried_operand + position)) {
        place = carried_place(&node, position);
        if (result && result->type != node.input(first_carried_operand + position)->type) {
          fail("{}: a loop carries {}, and its result is declared as {}", node.source,
               to_string(node.input(first_carried_operand + position)->type), to_string(result->type));
        }
      } else if (result) {
        place = place_of(result);
      }
      step.results.push_back(place ? task.slot_of(place->buffer, list_.buffers) : HostStep::none);
      step.types.push_back(result ? result->type : Type());
    }
    return task;
  }

  Task state_copy(const Place& next, Value current) {
    Task task{.sources = {name_of(current)}};
    const Expr each = sym::coordinate(0, current->elements());
    const Access from{task.slot_of(next.buffer, list_.buffers), each};
    const Access to{task.slot_of(place_of(current).buffer, list_.buffers), each};
    task.kernel.extents = {current->elements()};
    task.kernel.outer_axes = 1;
    task.kernel.body = {{.kind = Instruction::Kind::load, .dtype = current->dtype(), .access = from}};
    task.kernel.stores = {{.access = to}};
    return task;
  }

  const Graph& graph_;
  const Fusion& fusion_;
  const std::vector<passes::Layout> layouts_;
  const std::vector<DType> storage_;
  std::vector<std::optional<Place>> places_;
  std::map<std::pair<Value, Int>, Value> results_;
  std::map<std::pair<Value, Int>, Place> unread_carried_;
  TaskList list_;
  std::vector<Constant> constants_;
};

}  // namespace

GraphTasks tasks_of(const Graph& graph, Fusion& fusion, const passes::Traits& traits, const Choices& choices) {
  postpone_state_updates(graph, fusion);
  return TaskBuilder(graph, fusion, traits, choices).build();
}

}  // namespace ferrule::lir
