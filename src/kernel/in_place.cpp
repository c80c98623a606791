#include "kernel/in_place.hpp"

#include <algorithm>
#include <set>

namespace ferrule::lir {
namespace {

std::optional<int> copied_buffer(const Launch& launch, const std::vector<Buffer>& buffers) {
  const Kernel& kernel = launch.kernel;
  if (kernel.body.size() != 1 || kernel.body[0].kind != Instruction::Kind::load) return std::nullopt;
  const Access& read = kernel.body[0].access;
  const Buffer& source = buffers[launch.buffers[read.buffer]];
  const Buffer& target = buffers[launch.written()];
  const bool is_copy = read.offset == kernel.store.access.offset && read.guards.empty() &&
                       source.dtype == target.dtype && source.elements == target.elements &&
                       sym::product(kernel.extents) == target.elements;
  return is_copy ? std::optional(launch.buffers[read.buffer]) : std::nullopt;
}

/// Whether each element of `buffer` is read only by the iteration that stores to the same offset.
bool reads_only_what_it_writes(const Launch& launch, int buffer) {
  const Kernel& kernel = launch.kernel;
  const auto is_buffer = [&](const Access& access) { return launch.buffers[access.buffer] == buffer; };
  return !kernel.has(Instruction::Kind::check) && std::ranges::none_of(kernel.streams, is_buffer) &&
         std::ranges::all_of(accesses_of(kernel), [&](const Access& access) {
           return !is_buffer(access) || access.offset == kernel.store.access.offset;
         });
}

}  // namespace

void remove_copies(std::vector<Launch>& launches, const std::vector<Buffer>& buffers, bool overwrites_states) {
  std::vector<std::set<std::size_t>> touched_by(buffers.size());
  std::vector<bool> is_written(buffers.size());
  for (std::size_t i = 0; i < launches.size(); ++i) {
    for (const int buffer : launches[i].buffers) touched_by[buffer].insert(i);
    is_written[launches[i].written()] = true;
  }
  const auto rename = [&](int from, int to) {
    for (const std::size_t i : touched_by[from]) std::ranges::replace(launches[i].buffers, from, to);
    touched_by[to].merge(touched_by[from]);
  };

  std::vector<Launch> kept;
  std::vector<bool> is_removed(launches.size());
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const auto source = copied_buffer(launches[i], buffers);
    if (!source) continue;
    const int target = launches[i].written();
    const Buffer::Kind from = buffers[*source].kind;
    const Buffer::Kind to = buffers[target].kind;
    if (!overwrites_states && (from == Buffer::Kind::state || to == Buffer::Kind::state)) continue;
    // A state may be overwritten early only if it is overwritten in the end. That last write does not read it.
    auto last_read = touched_by[*source].rbegin();
    const bool is_replaced_state = from == Buffer::Kind::state && is_written[*source];
    if (is_replaced_state && *last_read != i && launches[*last_read].written() == *source) ++last_read;
    // A copy that is read after its state has been overwritten must stay a copy.
    const bool ends_in_time = is_replaced_state && *touched_by[target].rbegin() <= *touched_by[*source].rbegin();

    if (*source == target) {
      is_removed[i] = true;
    } else if (to == Buffer::Kind::temporary && (from == to || ends_in_time) && *last_read == i) {
      is_removed[i] = true;
      rename(target, *source);
    } else if (to == Buffer::Kind::state && from == Buffer::Kind::temporary) {
      const std::size_t producer = *touched_by[*source].begin();
      is_removed[i] = std::ranges::all_of(touched_by[target], [&](std::size_t other) {
        return other < producer || other == i ||
               (other == producer && reads_only_what_it_writes(launches[other], target));
      });
      if (is_removed[i]) rename(*source, target);
    }
  }
  for (std::size_t i = 0; i < launches.size(); ++i) {
    if (!is_removed[i]) kept.push_back(std::move(launches[i]));
  }
  launches = std::move(kept);
}

void overwrite_spent_rows(std::vector<Launch>& launches, const std::vector<Buffer>& buffers) {
  std::vector<std::size_t> first_use(buffers.size(), launches.size());
  std::vector<std::size_t> last_use(buffers.size());
  for (std::size_t i = 0; i < launches.size(); ++i) {
    for (const int buffer : launches[i].buffers) {
      first_use[buffer] = std::min(first_use[buffer], i);
      last_use[buffer] = i;
    }
  }
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const Launch& launch = launches[i];
    const int target = launch.written();
    const Buffer& result = buffers[target];
    const auto is_spent = [&](int source) {
      return source != target && last_use[source] == i && buffers[source].kind == Buffer::Kind::temporary &&
             buffers[source].dtype == result.dtype && buffers[source].elements == result.elements &&
             reads_only_what_it_writes(launch, source);
    };
    // A profile repeats each launch, which must not make indices run away, as a scan or integers could.
    if (launch.kernel.kind != Kernel::Kind::row || launch.kernel.has(Instruction::Kind::scan) ||
        !is_float(result.dtype) || result.kind != Buffer::Kind::temporary || first_use[target] != i ||
        sym::product(launch.kernel.extents) != result.elements) {
      continue;
    }
    const auto found = std::ranges::find_if(launch.buffers, is_spent);
    if (found == launch.buffers.end()) continue;
    const int source = *found;
    last_use[source] = last_use[target];
    for (std::size_t later = i; later <= last_use[source]; ++later)
      std::ranges::replace(launches[later].buffers, target, source);
  }
}

std::map<int, int> find_donors(const std::vector<Launch>& launches, const Program& program,
                               const std::vector<std::string>& donated) {
  const auto buffer_of = [&](Buffer::Kind kind, int position) {
    const auto is_it = [&](const Buffer& buffer) { return buffer.kind == kind && buffer.position == position; };
    return static_cast<int>(std::ranges::find_if(program.buffers, is_it) - program.buffers.begin());
  };
  std::map<int, int> donors;
  for (int input = 0; input < std::ssize(program.inputs); ++input) {
    if (std::ranges::count(donated, program.inputs[input].name) == 0) continue;
    const int source = buffer_of(Buffer::Kind::input, input);
    const auto reads_source = [&](const Launch& launch) { return std::ranges::count(launch.buffers, source) > 0; };
    for (int output = 0; output < std::ssize(program.outputs); ++output) {
      if (donors.contains(output) || program.outputs[output].type != program.inputs[input].type) continue;
      const auto writer = std::ranges::find(launches, buffer_of(Buffer::Kind::output, output), &Launch::written);
      if (writer == launches.end() || std::any_of(writer + 1, launches.end(), reads_source)) continue;
      if (reads_source(*writer) && !reads_only_what_it_writes(*writer, source)) continue;
      donors[output] = input;
      break;
    }
  }
  return donors;
}

}  // namespace ferrule::lir
