// Runs a loop.
//
// Where the count is known and the body is one block, many iterations are bound as one command list, which is launched
// again and again. Each of them has a place of its own in the scratch area for its number and for what it collects, so
// a launch costs one copy before it and one after for each stack, and the host never waits for the device.
// Other loops go one iteration at a time.
#include <algorithm>
#include <bit>

#include "base/interrupt.hpp"
#include "base/lists.hpp"
#include "runtime/run.hpp"

namespace ferrule::runtime {
namespace {

// Past these, the cost of starting a command list no longer shows.
constexpr Int max_unrolled_iterations = 64;
constexpr Int max_unrolled_launches = 512;
// Pieces should still be in a cache when they are copied.
constexpr Int max_unrolled_piece_bytes = 1 << 20;
constexpr Int least_stack_bytes = 4096;

}  // namespace

class Run::LoopRun {
 public:
  LoopRun(Run& run, const Loop& loop)
      : run_(run),
        loop_(loop),
        trips_(run.read(loop.starts) ? std::max<Int>(run.read(loop.trips), 0) : 0),
        runs_all_trips_(loop.continues.is_always_true()),
        stacks_(loop.collected.size()) {
    for (const Loop::Carried& carried : loop.carried) {
      if (carried.current.buffer == carried.next.buffer) continue;
      run.note_write_to(carried.current.buffer);
      (carried.current.shape == carried.next.shape ? alternating_ : resized_).push_back(&carried);
    }
  }

  void run() {
    const Block* only_block = loop_.body.size() == 1 ? std::get_if<Block>(&loop_.body.front().action) : nullptr;
    if (runs_all_trips_ && loop_.is_uniform && only_block) {
      run_unrolled(*only_block);
    } else {
      run_one_by_one();
    }
    if (done_ % 2 == 1) return_to_own_buffers();
    for (std::size_t i = 0; i < stacks_.size(); ++i) finish_stack(i);
  }

 private:
  struct Stack {
    Ints piece_shape;
    Int piece_bytes = 0;
    /// While the count is unknown, it grows here.
    Memory growing;
    Int capacity = 0;
  };

  Int bytes_of(const Operand& operand) const { return run_.sizes_.of(run_.program_.buffers[operand.buffer].bytes()); }

  Int most_unrolled(const Block& body) const {
    Int piece_bytes = 1;
    for (const Loop::Collected& each : loop_.collected) piece_bytes += std::max<Int>(bytes_of(each.piece), 0);
    return std::clamp<Int>(
        std::min(max_unrolled_launches / (std::ssize(body.launches) + 1), max_unrolled_piece_bytes / piece_bytes), 1,
        max_unrolled_iterations);
  }

  void run_unrolled(const Block& body) {
    for (const Int most = trips_ > 0 ? most_unrolled(body) : 0; done_ < trips_;) {
      allow_interrupt();
      const auto count = static_cast<Int>(std::bit_floor(static_cast<std::uint64_t>(std::min(most, trips_ - done_))));
      BoundBlock& bound = run_.executor_.binder.bind(run_.workspace_.bindings, body, run_.sizes_, {&loop_, count});
      run_.prepare(bound);
      std::byte* const scratch = run_.workspace_.scratch.start();
      if (loop_.iteration != no_buffer) {
        const auto [offset, stride] = bound.iteration_numbers;
        const Int spacing = stride / static_cast<Int>(sizeof(Int));
        numbers_.resize(count * spacing);
        for (Int i = 0; i < count; ++i) numbers_[i * spacing] = done_ + i;
        run_.copy(scratch + offset, numbers_.data(), count * stride);
      }
      run_.launch(bound);
      for (std::size_t i = 0; i < stacks_.size(); ++i)
        collect(i, scratch + bound.pieces[i].offset, count, bound.pieces[i].stride);
      if (count % 2 == 1) alternate();
      done_ += count;
    }
  }

  void run_one_by_one() {
    if (loop_.iteration != no_buffer) run_.provide(loop_.iteration, sizeof done_);
    for (bool continues = true; continues && done_ < trips_; ++done_) {
      allow_interrupt();
      if (loop_.iteration != no_buffer) run_.copy(run_.slots_[loop_.iteration].data, &done_, sizeof done_);
      run_.execute(loop_.body);
      continues = runs_all_trips_ || run_.read(loop_.continues);
      for (std::size_t i = 0; i < stacks_.size(); ++i) collect(i, run_.slots_[loop_.collected[i].piece.buffer].data);
      alternate();
      resize();
    }
  }

  /// Double buffering: what one iteration wrote, the next reads.
  void alternate() {
    for (const Loop::Carried* each : alternating_)
      std::swap(run_.slots_[each->current.buffer], run_.slots_[each->next.buffer]);
  }

  /// After an odd number of iterations, the last values are in the other buffers' memory.
  void return_to_own_buffers() {
    alternate();
    for (const Loop::Carried* each : alternating_)
      run_.hand_over(each->current, run_.sizes_.of(each->next.shape), run_.slots_[each->next.buffer]);
  }

  void resize() {
    // The next shapes may be in the symbols of the current ones, so all are found before any of those changes.
    std::vector<Ints> shapes;
    for (const Loop::Carried* each : resized_) shapes.push_back(run_.sizes_.of(each->next.shape));
    for (std::size_t i = 0; const Loop::Carried* each : resized_) {
      Slot& next = run_.slots_[each->next.buffer];
      run_.hand_over(each->current, shapes[i++], next);
      if (next.owner) next = {};
    }
  }

  void start_stack(std::size_t number) {
    const auto& [piece, whole] = loop_.collected[number];
    Stack& stack = stacks_[number];
    stack.piece_shape = run_.sizes_.of(piece.shape);
    stack.piece_bytes = bytes_of(piece);
    if (runs_all_trips_) run_.provide(whole.buffer, run_.settle(whole, joined({trips_}, stack.piece_shape)));
  }

  /// Appends `count` pieces, which lie `stride` bytes apart.
  void collect(std::size_t number, const void* pieces, Int count = 1, Int stride = 0) {
    const auto& [piece, whole] = loop_.collected[number];
    Stack& stack = stacks_[number];
    if (done_ == 0) start_stack(number);
    if (!loop_.is_uniform && run_.sizes_.of(piece.shape) != stack.piece_shape) {
      fail<InputError>("{}: a loop collects the shapes {} and {}", loop_.source, stack.piece_shape,
                       run_.sizes_.of(piece.shape));
    }
    const Int used = done_ * stack.piece_bytes;
    if (const Int needed = used + count * stack.piece_bytes; !runs_all_trips_ && needed > stack.capacity) {
      stack.capacity = std::max({needed, 2 * stack.capacity, least_stack_bytes});
      stack.growing = run_.driver_.reallocate(run_.context_.stream, std::move(stack.growing), used, stack.capacity);
    }
    void* const start = runs_all_trips_ ? run_.slots_[whole.buffer].data : stack.growing.get();
    const Rows rows{static_cast<std::size_t>(stack.piece_bytes), static_cast<std::size_t>(count),
                    static_cast<std::size_t>(stride)};
    run_.driver_.copy(static_cast<std::byte*>(start) + used, pieces, rows, run_.context_.stream);
  }

  void finish_stack(std::size_t number) {
    const Operand& whole = loop_.collected[number].stack;
    const Stack& stack = stacks_[number];
    if (done_ == 0) {
      // With no piece to go by, the sizes that only a piece would give are 0.
      for (const int axis : whole.defined_axes) run_.sizes_.define(whole.shape[axis], 0);
      run_.hand_over(whole, joined({0}, run_.sizes_.of(part(whole.shape, 1, std::ssize(whole.shape)))), {});
    } else if (!runs_all_trips_) {
      run_.hand_over(whole, joined({done_}, stack.piece_shape), {stack.growing.get(), stack.growing, stack.capacity});
    }
  }

  Run& run_;
  const Loop& loop_;
  const Int trips_;
  const bool runs_all_trips_;
  Int done_ = 0;
  std::vector<const Loop::Carried*> alternating_;
  std::vector<const Loop::Carried*> resized_;  ///< Those whose shapes change.
  std::vector<Stack> stacks_;
  Ints numbers_;
};

void Run::run_loop(const Loop& loop) { LoopRun(*this, loop).run(); }

}  // namespace ferrule::runtime
