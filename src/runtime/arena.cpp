#include "runtime/arena.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/lists.hpp"
#include "base/memory.hpp"

namespace ferrule::runtime {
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

class TimelineBuilder {
 public:
  explicit TimelineBuilder(const StepMoments& visit) : visit_(visit) {}

  void add(const Steps& steps) {
    for (const Step& step : steps) {
      const std::size_t begin = timeline.size();
      std::visit([&](const auto& action) { add_action(action); }, step.action);
      if (visit_) visit_(step, begin, timeline.size());
    }
  }

  Timeline timeline;

 private:
  void add_moment(std::vector<int> buffers) {
    std::erase(buffers, no_buffer);
    for (const int buffer : buffers) first_moments_.emplace(buffer, timeline.size());
    timeline.push_back(std::move(buffers));
  }

  void add_action(const Block& block) {
    for (const Launch& launch : block.launches) add_moment(launch.buffers);
  }
  void add_action(const Copy& copy) { add_moment({copy.from.buffer, copy.to.buffer}); }
  void add_action(const Call& call) {
    std::vector<int> buffers{call.result.buffer};
    for (const Operand& operand : call.operands) buffers.push_back(operand.buffer);
    add_moment(buffers);
  }
  void add_action(const Branch& branch) {
    add_moment({branch.condition.buffer});
    add(branch.then_steps);
    add(branch.else_steps);
  }
  void add_action(const Loop& loop) {
    std::vector<int> own{loop.trips.buffer, loop.starts.buffer, loop.continues.buffer, loop.iteration};
    for (const auto& [current, next] : loop.carried) own.insert(own.end(), {current.buffer, next.buffer});
    for (const auto& [piece, stack] : loop.collected) own.insert(own.end(), {piece.buffer, stack.buffer});
    add_moment(own);
    const std::size_t first_in_body = timeline.size();
    add(loop.body);

    std::set<int> needed_again(own.begin(), own.end());
    for (const std::vector<int>& moment : std::span(timeline).subspan(first_in_body)) {
      for (const int buffer : moment) {
        if (first_moments_.at(buffer) < first_in_body) needed_again.insert(buffer);
      }
    }
    add_moment({needed_again.begin(), needed_again.end()});
  }

  const StepMoments& visit_;
  std::map<int, std::size_t> first_moments_;
};

Int room_for(const Buffer& buffer, const Sizes& sizes, Int alignment) {
  // In a loop that will not run, a size may be anything.
  const Int count = std::max<Int>(sizes.of(buffer.elements), 1);
  if (count > Int{1} << 56) fail<InputError>("these inputs need a tensor of {} elements", count);
  return round_up(count * static_cast<Int>(size_of(buffer.dtype)), alignment);
}

}  // namespace

Timeline timeline_of(const Steps& steps, const StepMoments& visit) {
  TimelineBuilder builder(visit);
  builder.add(steps);
  return std::move(builder.timeline);
}

Timeline timeline_of(const Block& block) {
  Timeline timeline;
  for (const Launch& launch : block.launches) timeline.push_back(launch.buffers);
  return timeline;
}

ArenaPlan plan_arena(const Program& program, const Timeline& timeline, const Sizes& sizes,
                     const std::function<bool(int buffer)>& is_placed) {
  std::vector<int> uses_left(program.buffers.size());
  for (const std::vector<int>& moment : timeline) {
    for (const int buffer : moment) ++uses_left[buffer];
  }
  ArenaPlan plan{.offsets = Ints(program.buffers.size())};
  Ints taken(program.buffers.size());
  Holes holes;
  for (const std::vector<int>& moment : timeline) {
    for (const int buffer : moment) {
      if (taken[buffer] > 0 || !is_placed(buffer)) continue;
      taken[buffer] = room_for(program.buffers[buffer], sizes, program.arena_alignment);
      plan.offsets[buffer] = holes.take(taken[buffer]);
    }
    for (const int buffer : moment) {
      if (--uses_left[buffer] == 0 && taken[buffer] > 0) holes.give_back(plan.offsets[buffer], taken[buffer]);
    }
  }
  plan.bytes = holes.end();
  return plan;
}

ArenaPlan plan_arena(const Program& program, const Timeline& timeline, const Sizes& sizes) {
  return plan_arena(program, timeline, sizes, [&](int number) {
    return program.buffers[number].kind == Buffer::Kind::temporary && !program.buffers[number].is_late;
  });
}

}  // namespace ferrule::runtime
