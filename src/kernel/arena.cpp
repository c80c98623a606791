#include "kernel/arena.hpp"

#include <algorithm>
#include <map>

namespace ferrule::lir {
namespace {

class Holes {
 public:
  /// The tightest hole that fits, or else the end of the arena.
  Int take(Int bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->second >= bytes && (best == holes_.end() || hole->second < best->second)) best = hole;
    }
    if (best == holes_.end()) {
      Int start = end_;
      if (!holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == end_) {
        start = holes_.rbegin()->first;
        holes_.erase(start);
      }
      if (__builtin_add_overflow(start, bytes, &end_)) fail<InputError>("these inputs need more than 2^63 bytes");
      return start;
    }
    const auto [start, size] = *best;
    holes_.erase(best);
    if (size > bytes) holes_[start + bytes] = size - bytes;
    return start;
  }

  void give_back(Int start, Int bytes) {
    if (const auto next = holes_.find(start + bytes); next != holes_.end()) {
      bytes += next->second;
      holes_.erase(next);
    }
    const auto hole = holes_.emplace(start, bytes).first;
    if (hole != holes_.begin() && std::prev(hole)->first + std::prev(hole)->second == start) {
      std::prev(hole)->second += bytes;
      holes_.erase(hole);
    }
  }

  Int end() const { return end_; }

 private:
  std::map<Int, Int> holes_;
  Int end_ = 0;
};

}  // namespace

ArenaPlan plan_arena(const Program& program, const ir::Sizes& sizes, Int alignment) {
  std::vector<int> uses_left(program.buffers.size());
  for (const Step& step : program.steps) {
    for (const int buffer : step.buffers) ++uses_left[buffer];
  }
  ArenaPlan plan{.offsets = Ints(program.buffers.size())};
  Ints taken(program.buffers.size());
  Holes holes;
  for (const Step& step : program.steps) {
    for (const int buffer : step.buffers) {
      const auto& [kind, position, dtype, elements] = program.buffers[buffer];
      if (kind != Buffer::Kind::temporary || taken[buffer] > 0) continue;
      const Int count = sizes.of(elements);
      if (count > Int{1} << 56) fail<InputError>("these inputs need a tensor of {} elements", count);
      taken[buffer] =
          (std::max<Int>(count * static_cast<Int>(size_of(dtype)), 1) + alignment - 1) / alignment * alignment;
      plan.offsets[buffer] = holes.take(taken[buffer]);
    }
    for (const int buffer : step.buffers) {
      if (--uses_left[buffer] == 0 && taken[buffer] > 0) holes.give_back(plan.offsets[buffer], taken[buffer]);
    }
  }
  plan.bytes = holes.end();
  return plan;
}

}  // namespace ferrule::lir
