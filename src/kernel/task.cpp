#include "kernel/task.hpp"

#include <algorithm>

namespace ferrule::lir {

bool Task::touches(int buffer) const { return std::ranges::count(buffers, buffer) > 0; }

bool Task::writes(int buffer) const { return std::ranges::count(written(), buffer) > 0; }

std::vector<int> Task::written() const {
  std::vector<int> found;
  for (const Store& store : kernel.stores) found.push_back(buffers[store.access.buffer]);
  if (!host_step) return found;
  for (const int slot : host_step->results) {
    if (slot != HostStep::none) found.push_back(buffers[slot]);
  }
  return found;
}

int Task::slot_of(int buffer, const std::vector<Buffer>& all) {
  const auto slot = static_cast<int>(std::ranges::find(buffers, buffer) - buffers.begin());
  if (slot < std::ssize(buffers)) return slot;
  buffers.push_back(buffer);
  kernel.buffers.push_back(all[buffer].dtype);
  kernel.constant_bytes.push_back(all[buffer].kind == Buffer::Kind::constant ? *all[buffer].bytes().constant() : 0);
  return slot;
}

void Task::add_sources_of(const Task& earlier) {
  std::erase_if(sources, [&](const std::string& source) { return std::ranges::count(earlier.sources, source) > 0; });
  sources = joined(earlier.sources, sources);
}

}  // namespace ferrule::lir
