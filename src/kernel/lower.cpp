#include "kernel/lower.hpp"

#include <algorithm>
#include <map>

#include "kernel/arguments.hpp"
#include "kernel/in_place.hpp"
#include "kernel/region.hpp"
#include "passes/layouts.hpp"

namespace ferrule::lir {
namespace {

using namespace ir;

class Lowerer {
 public:
  Lowerer(const Graph& graph, const passes::Traits& traits, const Choices& choices)
      : graph_(graph),
        choices_(choices),
        layouts_(passes::choose_layouts(graph, traits)),
        fusion_(fuse(graph, choices.fusion)),
        places_(layouts_.size()) {}

  Lowered run() {
    Program& program = lowered_.program;
    program.inputs = ports_of(graph_.inputs);
    program.arena_alignment = choices_.arena_alignment;
    program.requirements = graph_.requirements;
    for (const auto& [name, value] : graph_.outputs) program.outputs.push_back({name, value->type});
    const std::vector<Place> results = place_boundary();
    postpone_state_updates();

    std::vector<Launch> launches;
    const std::function<Place(Value)> place = [this](Value value) { return place_of(value); };
    for (const Group& group : fusion_.groups) {
      if (group.value->elements() == 0) continue;
      if (const auto [reason, hint] = group.why; !hint.empty() && group.part == 0) {
        lowered_.missed.push_back({group.owner->source, std::string(reason), std::string(hint)});
      }
      launches.push_back(
          build_kernel(group, group.owner ? place_of(group.owner) : results[group.part], fusion_.is_stored, place));
    }
    // States are overwritten last, once nothing needs their old values.
    for (std::size_t i = 0; i < graph_.states.size(); ++i) {
      const auto& [current, next] = graph_.states[i];
      if (current != next) launches.push_back(state_copy(results[graph_.outputs.size() + i], current));
    }
    remove_copies(launches, program.buffers, choices_.updates_in_place);
    overwrite_spent_rows(launches, program.buffers);
    program.donors = find_donors(launches, program, choices_.donated_inputs);
    note_copied_states(launches);
    share_offsets(launches);
    for (Launch& launch : launches) add_step(std::move(launch));
    return std::move(lowered_);
  }

 private:
  Place add_buffer(Buffer::Kind kind, std::size_t position, Value value, DType dtype, int innermost) {
    lowered_.program.buffers.push_back({kind, static_cast<int>(position), dtype, value->elements()});
    return {static_cast<int>(lowered_.program.buffers.size()) - 1, dtype, innermost};
  }

  /// Gives the place of each result.
  std::vector<Place> place_boundary() {
    const auto row_major = [&](Buffer::Kind kind, std::size_t position, Value value) {
      return add_buffer(kind, position, value, value->dtype(), std::max(value->rank() - 1, 0));
    };
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i) {
      places_[graph_.inputs[i]->id] = row_major(Buffer::Kind::input, i, graph_.inputs[i]);
    }
    for (std::size_t i = 0; i < graph_.states.size(); ++i) {
      places_[graph_.states[i].current->id] = row_major(Buffer::Kind::state, i, graph_.states[i].current);
    }
    std::vector<Place> places;
    for (const Value result : graph_.results()) {
      const std::size_t i = places.size();
      places.push_back(
          row_major(i < graph_.outputs.size() ? Buffer::Kind::output : Buffer::Kind::temporary, i, result));
      if (fusion_.is_written_directly[i] && !result->is(op::input)) places_[result->id] = places.back();
    }
    return places;
  }

  /// An update that nothing reads can wait until the old value has had all its readers, and then be made in place.
  void postpone_state_updates() {
    if (graph_.states.empty()) return;
    const std::vector<Values> users = users_of(graph_);
    const Values results = graph_.results();
    std::set<Value> waiting;
    for (const auto& [current, next] : graph_.states) {
      // Waiting keeps operands alive, so an update that is the only reader, as a gradient's is, does not.
      Value reader = current;
      while (reader != next && !users[reader->id].empty() &&
             std::ranges::count(users[reader->id], users[reader->id].front()) == std::ssize(users[reader->id]))
        reader = users[reader->id].front();
      const bool has_other_readers = reader != next && !users[current->id].empty();
      if (has_other_readers && users[next->id].empty() && std::ranges::count(results, next) == 1) waiting.insert(next);
    }
    std::ranges::stable_partition(fusion_.groups, [&](const Group& group) { return !waiting.contains(group.owner); });
  }

  Place place_of(Value value) {
    std::optional<Place>& place = places_[value->id];
    if (place) return *place;
    const auto& [innermost, storage] = layouts_[value->id];
    const DType dtype = storage.value_or(choices_.storage.empty() ? value->dtype() : choices_.storage[value->id]);
    const auto kind = value->is_static() ? Buffer::Kind::constant : Buffer::Kind::temporary;
    place = add_buffer(kind, lowered_.constants.size(), value, dtype, innermost);
    if (value->is_static()) lowered_.constants.push_back({value, dtype});
    return *place;
  }

  Launch state_copy(const Place& next, Value current) {
    const Expr each = sym::coordinate(0, current->elements());
    return {.kernel = {.extents = {current->elements()},
                       .outer_axes = 1,
                       .buffers = {next.dtype, next.dtype},
                       .body = {{.kind = Instruction::Kind::load, .dtype = next.dtype, .access = {0, each}}},
                       .store = {.access = {1, each}}},
            .buffers = {next.buffer, place_of(current).buffer},
            .sources = {name_of(current)}};
  }

  void note_copied_states(const std::vector<Launch>& launches) {
    for (const State& state : graph_.states) {
      const int buffer = place_of(state.current).buffer;
      const auto is_copy = [&](const Launch& launch) {
        return launch.written() == buffer && launch.sources == std::vector{name_of(state.current)};
      };
      if (std::ranges::any_of(launches, is_copy)) lowered_.program.copied_states.push_back(name_of(state.current));
    }
  }

  /// Symbols are renamed by position, so that layers of equal shape share one kernel.
  void add_step(Launch launch) {
    Program& program = lowered_.program;
    Step step{
        .buffers = launch.buffers, .first_site = static_cast<int>(program.sites.size()), .sources = launch.sources};
    step.stored_because = launch.group ? launch.group->why.reason : "it is the next value of a state";
    std::optional<Region> region = launch.group ? region_of(launch.kernel, launch.group->value->shape()) : std::nullopt;
    program.sites.insert(program.sites.end(), launch.sites.begin(), launch.sites.end());
    merge_axes(launch.kernel);
    Arguments arguments(launch);
    Kernel kernel = arguments.renamed(std::move(launch.kernel));
    if (region) kernel.region = std::make_shared<const Region>(substituted(*region, arguments.renaming()));
    step.sizes = arguments.values;
    kernel.symbols = static_cast<int>(step.sizes.size());
    for (const int number : step.buffers) {
      const Buffer& buffer = program.buffers[number];
      kernel.constant_bytes.push_back(buffer.kind == Buffer::Kind::constant ? *buffer.bytes().constant() : 0);
    }
    const auto [entry, is_new] = kernel_numbers_.emplace(to_string(kernel), program.kernels.size());
    if (is_new) program.kernels.push_back(std::move(kernel));
    step.kernel = entry->second;
    program.steps.push_back(std::move(step));
  }

  const Graph& graph_;
  const Choices& choices_;
  std::vector<passes::Layout> layouts_;
  Fusion fusion_;
  std::vector<std::optional<Place>> places_;
  std::map<std::string, int> kernel_numbers_;
  Lowered lowered_;
};

}  // namespace

Lowered lower(const Graph& graph, const passes::Traits& traits, const Choices& choices) {
  return Lowerer(graph, traits, choices).run();
}

}  // namespace ferrule::lir
