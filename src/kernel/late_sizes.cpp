#include "kernel/late_sizes.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/lists.hpp"
#include "runtime/arena.hpp"

namespace ferrule::lir {
namespace {

using namespace runtime;
using Symbols = std::set<const sym::Atom*>;

bool is_symbol(const Expr& e) { return e.atom() && e.atom()->is_leaf(); }

bool is_within(const Expr& e, const Symbols& symbols) {
  return std::ranges::all_of(e.leaves(), [&](const sym::Atom* leaf) { return symbols.contains(leaf); });
}

Symbols early_symbols_of(const Program& program) {
  Symbols symbols;
  for (const Port& input : program.inputs) {
    for (const Expr& size : joined(input.type.shape, input.sizes)) {
      if (is_symbol(size)) symbols.insert(size.atom());
    }
  }
  return symbols;
}

/// Follows which symbols have values, step by step. Those that a region defines are unknown after it.
class Definitions {
 public:
  Definitions(const Program& program, const Symbols& early) {
    for_each_step(program.steps, [&](const Step& step) {
      const auto* loop = std::get_if<Loop>(&step.action);
      if (!loop) return;
      for (const auto& [current, next] : loop->carried) {
        for (std::size_t axis = 0; axis < current.shape.size(); ++axis) {
          const Expr& extent = current.shape[axis];
          if (extent != next.shape.at(axis) && is_symbol(extent) && !early.contains(extent.atom()))
            changing_[current.buffer].insert(extent.atom());
        }
      }
    });
  }

  /// Also joins neighbouring blocks, and gives each requirement to the first block at which it can be checked.
  void follow(Steps& steps, Symbols& known, std::vector<Requirement> pending = {}) {
    Steps result;
    const auto open_block = [&]() -> Block& {
      if (result.empty() || !std::holds_alternative<Block>(result.back().action)) result.push_back({Block{}});
      return std::get<Block>(result.back().action);
    };
    const auto place_requirements = [&] {
      std::erase_if(pending, [&](const Requirement& requirement) {
        if (!is_within(requirement.nonnegative, known)) return false;
        open_block().requirements.push_back(requirement);
        return true;
      });
    };
    place_requirements();
    for (Step& step : steps) {
      if (auto* block = std::get_if<Block>(&step.action)) {
        pending = joined(std::move(pending), block->requirements);
        for (Launch& launch : block->launches) {
          ensure(std::ranges::all_of(launch.scalars, [&](const Expr& e) { return is_within(e, known); }),
                 "a kernel needs a size before the step that gives it");
          open_block().launches.push_back(std::move(launch));
        }
      } else {
        std::visit([&](auto& action) { follow_action(action, known); }, step.action);
        result.push_back(std::move(step));
      }
      place_requirements();
    }
    steps = std::move(result);
  }

 private:
  void define(Operand& written, Symbols& known) {
    for (int axis = 0; axis < std::ssize(written.shape); ++axis) {
      const Expr& extent = written.shape[axis];
      if (!is_symbol(extent)) continue;
      // Two loops may have come from one, and then share the symbols of what they carry.
      const bool is_new = known.insert(extent.atom()).second;
      if (is_new || changing_[written.buffer].contains(extent.atom())) written.defined_axes.push_back(axis);
    }
    definitions_ += written.defined_axes.size();
  }

  static void follow_action(Block&, Symbols&) {}
  void follow_action(Copy& copy, Symbols& known) { define(copy.to, known); }
  void follow_action(Call& call, Symbols& known) { define(call.result, known); }

  void follow_action(Branch& branch, Symbols& known) {
    Symbols after_then = known;
    follow(branch.then_steps, after_then);
    follow(branch.else_steps, known);
    std::erase_if(known, [&](const sym::Atom* symbol) { return !after_then.contains(symbol); });
  }

  void follow_action(Loop& loop, Symbols& known) {
    const std::size_t earlier_definitions = definitions_;
    Symbols inside = known;
    follow(loop.body, inside);
    for (auto& [current, next] : loop.carried) define(current, inside);
    const auto keeps_shape = [](const Loop::Carried& each) { return each.current.shape == each.next.shape; };
    loop.is_uniform = definitions_ == earlier_definitions && std::ranges::all_of(loop.carried, keeps_shape);
    // The stacks share the symbol of their count, and the loop may give it to any of them first.
    const Symbols before = known;
    for (Loop::Collected& each : loop.collected) {
      Symbols own = before;
      define(each.stack, own);
      known.merge(own);
    }
  }

  std::map<int, Symbols> changing_;  ///< For the buffer of each carried value, the sizes that change as it goes round.
  std::size_t definitions_ = 0;
};

/// Decides which buffers are late, and how long those live.
class Lifetimes {
 public:
  Lifetimes(Program& program, const Symbols& early)
      : program_(program), early_(early), first_(program.buffers.size(), never), last_(program.buffers.size()) {
    const Timeline timeline = timeline_of(program.steps, [&](const Step& step, std::size_t begin, std::size_t end) {
      // The program is ours to change. The timeline only has no need to.
      steps_.push_back({const_cast<Step*>(&step), begin, end});
    });
    for (std::size_t moment = 0; moment < timeline.size(); ++moment) {
      for (const int buffer : timeline[moment]) {
        first_[buffer] = std::min(first_[buffer], moment);
        last_[buffer] = moment;
      }
    }
    for (int buffer = 0; buffer < std::ssize(program.buffers); ++buffer) {
      if (program.buffers[buffer].kind == Buffer::Kind::temporary && first_[buffer] != never)
        ending_at_.emplace(last_[buffer], buffer);
    }
  }

  void mark_late_buffers() {
    const auto is_late = [&](const Expr& size) { return !is_within(size, early_); };
    for (Buffer& buffer : program_.buffers) {
      buffer.is_late = buffer.kind == Buffer::Kind::output
                           ? std::ranges::any_of(program_.outputs[buffer.position].type.shape, is_late)
                           : is_late(buffer.elements);
    }
    // A side that is not taken should cost no memory, and its sizes may make no sense.
    for (const Span& span : steps_) {
      if (!std::holds_alternative<Branch>(span.step->action)) continue;
      for (const int buffer : ending_in(span)) program_.buffers[buffer].is_late |= first_[buffer] >= span.begin;
    }
    // Buffers that swap their memory must get it in the same way.
    for (const Span& span : steps_) {
      const auto* loop = std::get_if<Loop>(&span.step->action);
      if (!loop) continue;
      for (const auto& [current, next] : loop->carried) {
        if (current.shape == next.shape)
          program_.buffers[next.buffer].is_late = program_.buffers[current.buffer].is_late;
      }
    }
  }

  void plan_releases() {
    for (const Span& span : steps_) {
      auto* block = std::get_if<Block>(&span.step->action);
      for (const int buffer : ending_in(span)) {
        if (!program_.buffers[buffer].is_late) continue;
        const bool is_local = block && first_[buffer] >= span.begin;
        (is_local ? block->locals : span.step->releases).push_back(buffer);
      }
      if (!block) continue;
      std::ranges::sort(block->locals);
      block->late_symbols = late_symbols_of(*block);
    }
  }

 private:
  static constexpr std::size_t never = SIZE_MAX;

  struct Span {
    Step* step;
    std::size_t begin;
    std::size_t end;
  };

  /// The temporaries that a step is the last to use.
  std::vector<int> ending_in(const Span& span) const {
    std::vector<int> buffers;
    for (auto entry = ending_at_.lower_bound(span.begin); entry != ending_at_.lower_bound(span.end); ++entry)
      buffers.push_back(entry->second);
    return buffers;
  }

  Exprs late_symbols_of(const Block& block) const {
    Exprs symbols;
    const auto note = [&](const Expr& size) {
      for (const sym::Atom* leaf : size.leaves()) {
        if (!early_.contains(leaf) && std::ranges::count(symbols, leaf, &Expr::atom) == 0)
          symbols.push_back(Expr::of(leaf));
      }
    };
    for (const Requirement& requirement : block.requirements) note(requirement.nonnegative);
    for (const Launch& launch : block.launches) {
      std::ranges::for_each(launch.scalars, note);
      for (const int buffer : launch.buffers) note(program_.buffers[buffer].elements);
    }
    return symbols;
  }

  Program& program_;
  const Symbols& early_;
  std::vector<Span> steps_;
  std::vector<std::size_t> first_;
  std::vector<std::size_t> last_;
  std::multimap<std::size_t, int> ending_at_;
};

}  // namespace

void resolve_late_sizes(Program& program) {
  const Symbols early = early_symbols_of(program);
  const auto late = std::ranges::stable_partition(
      program.requirements, [&](const Requirement& requirement) { return is_within(requirement.nonnegative, early); });
  const std::vector<Requirement> pending(late.begin(), late.end());
  program.requirements.erase(late.begin(), late.end());
  Symbols known = early;
  Definitions(program, early).follow(program.steps, known, pending);

  Lifetimes lifetimes(program, early);
  lifetimes.mark_late_buffers();
  lifetimes.plan_releases();
}

}  // namespace ferrule::lir
