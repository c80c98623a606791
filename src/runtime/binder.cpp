#include "runtime/binder.hpp"

#include <algorithm>

namespace ferrule::runtime {
namespace {

// A loop of any length needs a command list for each power of two up to its most unrolled iterations.
constexpr std::size_t kept_for_each_block = 16;

/// Moves it to the front. Null if there is none.
template <class Entry, class IsWanted>
Entry* find_recent(std::list<Entry>& entries, const IsWanted& is_wanted) {
  const auto found = std::ranges::find_if(entries, is_wanted);
  if (found == entries.end()) return nullptr;
  entries.splice(entries.begin(), entries, found);
  return &entries.front();
}

std::unique_ptr<Module> load_on(const Driver& driver, const Program& program, const ModuleSettings& settings) {
  const Driver::Use use(driver);
  return driver.load(program, settings);
}

bool has_work(const Kernel& kernel, const Ints& scalars) {
  const auto is_empty = [&](const Expr& extent) { return evaluate_for(extent, scalars) == 0; };
  return std::ranges::none_of(std::span(kernel.extents).first(kernel.outer_axes), is_empty);
}

std::size_t early_checks_in(const Program& program, const std::vector<Dispatch>& dispatches) {
  std::size_t count = dispatches.size();
  if (count < least_unawaited_launches) return 0;
  while (count > 0 && dispatches[count - 1].launch->first_site == std::ssize(program.sites)) --count;
  return count <= most_awaited_launches ? count : 0;
}

}  // namespace

bool Area::reserve(Int bytes, Int alignment, const Driver& driver, Stream stream) {
  if (bytes <= bytes_) return false;
  if (memory_) driver.wait(stream);
  *this = {};
  memory_ = driver.allocate(bytes + alignment);
  start_ = static_cast<std::byte*>(memory_.get()) + (-address_of(memory_.get()) & (alignment - 1));
  bytes_ = bytes;
  return true;
}

class Binder::BlockBinder {
 public:
  BlockBinder(const Binder& binder, const Bindings& bindings, const Block& block, const Sizes& sizes,
              const Unrolling& unrolling)
      : binder_(binder),
        program_(binder.program_),
        bindings_(bindings),
        block_(block),
        sizes_(sizes),
        unrolling_(unrolling) {}

  BoundBlock bind() {
    sizes_.check(block_.requirements);
    lay_out_scratch();
    for (Int iteration = 0; iteration < unrolling_.iterations; ++iteration) {
      for (const Launch& launch : block_.launches) add_dispatch(launch, iteration);
    }
    bound_.early_checks = early_checks_in(program_, bound_.dispatches);
    bound_.commands = binder_.module_->record(bound_.dispatches, static_cast<IndexError*>(bindings_.error.get()));
    bound_.commands_offset = take_scratch(bound_.commands->scratch_bytes());
    return std::move(bound_);
  }

 private:
  /// An offset from a buffer's start, or in the scratch area.
  struct Place {
    int buffer;
    Int offset = 0;
  };

  bool is_local(int buffer) const { return std::ranges::binary_search(block_.locals, buffer); }

  Int take_scratch(Int bytes) {
    constexpr Int cache_line = 64;
    const Int start = round_up(bound_.scratch_bytes, std::max(program_.arena_alignment, cache_line));
    if (bytes > 0) bound_.scratch_bytes = start + bytes;
    return start;
  }

  BoundBlock::Series series_for(int buffer) {
    const Int bytes = std::max<Int>(sizes_.of(program_.buffers[buffer].bytes()), 1);
    const Int stride = round_up(bytes, static_cast<Int>(binder_.driver_.alignment));
    return {take_scratch(stride * unrolling_.iterations), stride};
  }

  void lay_out_scratch() {
    if (!block_.locals.empty()) {
      locals_ = plan_arena(program_, timeline_of(block_), sizes_, [&](int buffer) { return is_local(buffer); });
      bound_.scratch_bytes = locals_.bytes;
    }
    const Loop* loop = unrolling_.loop;
    if (!loop) return;
    if (loop->iteration != no_buffer) bound_.iteration_numbers = series_for(loop->iteration);
    for (const Loop::Collected& each : loop->collected) bound_.pieces.push_back(series_for(each.piece.buffer));
  }

  Place place_of(int buffer, Int iteration) const {
    if (is_local(buffer)) return {in_scratch, locals_.offsets[buffer]};
    const Loop* loop = unrolling_.loop;
    if (!loop) return {buffer};
    const auto in = [&](const BoundBlock::Series& series) {
      return Place{in_scratch, series.offset + iteration * series.stride};
    };
    if (buffer == loop->iteration) return in(bound_.iteration_numbers);
    for (std::size_t i = 0; i < loop->collected.size(); ++i) {
      if (buffer == loop->collected[i].piece.buffer) return in(bound_.pieces[i]);
    }
    if (iteration % 2 == 0) return {buffer};
    for (const auto& [current, next] : loop->carried) {
      if (buffer == current.buffer) return {next.buffer};
      if (buffer == next.buffer) return {current.buffer};
    }
    return {buffer};
  }

  /// Nothing if it may change.
  std::optional<Int> fixed_address_of(int number) const {
    if (number == in_scratch) return std::nullopt;
    const Buffer& buffer = program_.buffers[number];
    if (buffer.kind == Buffer::Kind::constant) return address_of(program_.constants[buffer.position].value.data());
    if (buffer.kind != Buffer::Kind::temporary || buffer.is_late || binder_.alternates_[number]) return std::nullopt;
    return address_of(bindings_.arena.start()) + bindings_.recent.front().arena.offsets[number];
  }

  bool is_repeatable(const Launch& launch) const {
    const Kernel& kernel = program_.kernels[launch.kernel];
    for (std::size_t written = 0; written < launch.buffers.size(); ++written) {
      for (std::size_t read = 0; read < launch.buffers.size() && kernel.uses[written].stores > 0; ++read) {
        const bool is_same = binder_.memory_of_[launch.buffers[read]] == binder_.memory_of_[launch.buffers[written]];
        if (is_same && kernel.uses[read].loads > 0) return false;
      }
    }
    return !kernel.is_atomic;
  }

  void note_if_late(int buffer) {
    if (buffer == in_scratch || !program_.buffers[buffer].is_late) return;
    if (std::ranges::count(bound_.late_buffers, buffer, &std::pair<int, Int>::first) == 0)
      bound_.late_buffers.emplace_back(buffer, sizes_.of(program_.buffers[buffer].bytes()));
  }

  void add_dispatch(const Launch& launch, Int iteration) {
    Dispatch dispatch{.launch = &launch, .scalars = sizes_.of(launch.scalars), .is_repeatable = is_repeatable(launch)};
    if (!has_work(program_.kernels[launch.kernel], dispatch.scalars)) return;
    for (const int number : launch.buffers) {
      const auto [buffer, offset] = place_of(number, iteration);
      const std::optional<Int> address = fixed_address_of(buffer);
      const bool is_written = program_.kernels[launch.kernel].uses[dispatch.addresses.size()].stores > 0;
      bound_.writes_state |= is_written && (program_.buffers[number].kind == Buffer::Kind::state);
      if (!address) bound_.patches.push_back({bound_.dispatches.size(), dispatch.addresses.size(), buffer, offset});
      dispatch.addresses.push_back(address.value_or(0));
      dispatch.bytes.push_back(sizes_.of(program_.buffers[number].bytes()));
      note_if_late(buffer);
    }
    bound_.dispatches.push_back(std::move(dispatch));
  }

  const Binder& binder_;
  const Program& program_;
  const Bindings& bindings_;
  const Block& block_;
  const Sizes& sizes_;
  const Unrolling& unrolling_;
  ArenaPlan locals_;
  BoundBlock bound_;
};

Binder::Binder(const Program& program, const Driver& driver, const ModuleSettings& settings)
    : program_(program),
      driver_(driver),
      module_(load_on(driver, program, settings)),
      timeline_(timeline_of(program.steps)),
      alternates_(program.buffers.size()) {
  for_each_step(program.steps, [&](const Step& step) {
    const auto* loop = std::get_if<Loop>(&step.action);
    if (!loop) return;
    for (const auto& [current, next] : loop->carried) {
      if (current.buffer != next.buffer) alternates_[current.buffer] = alternates_[next.buffer] = true;
    }
  });
  for (int buffer = 0; buffer < std::ssize(program.buffers); ++buffer) memory_of_.push_back(buffer);
  for (const auto& [output, input] : program.donations)
    memory_of_[buffer_of(program.buffers, Buffer::Kind::output, output)] =
        buffer_of(program.buffers, Buffer::Kind::input, input);
}

bool Binder::fits(const Binding& binding, std::span<const Tensor> inputs) const {
  if (inputs.size() != binding.inputs.size()) return false;
  for (std::size_t i = 0; const Tensor& bound : binding.inputs) {
    const bool holds_sizes = !program_.inputs[i].sizes.empty();
    const Tensor& given = inputs[i++];
    if (given.dtype() != bound.dtype() || given.shape() != bound.shape()) return false;
    if (holds_sizes && (given.device() != Device() || raw_bytes(given) != raw_bytes(bound))) return false;
  }
  return true;
}

Binding Binder::fresh_binding(std::span<const Tensor> inputs) const {
  Binding binding{.sizes = Sizes(program_.inputs, inputs, program_.requirements)};
  for (std::size_t i = 0; const Tensor& input : inputs) {
    const bool holds_sizes = !program_.inputs[i++].sizes.empty();
    binding.inputs.push_back(holds_sizes ? copy_of(input) : Tensor(input.dtype(), input.shape(), nullptr));
  }
  binding.output_shapes.resize(program_.outputs.size());
  binding.arena = plan_arena(program_, timeline_, binding.sizes);
  binding.needed_bytes = binding.arena.bytes;
  for (const Buffer& buffer : program_.buffers) {
    const bool is_early_output = buffer.kind == Buffer::Kind::output && !buffer.is_late;
    if (is_early_output)
      binding.output_shapes[buffer.position] = binding.sizes.of(program_.outputs[buffer.position].type.shape);
    if (is_early_output || buffer.kind == Buffer::Kind::input) binding.needed_bytes += binding.sizes.of(buffer.bytes());
  }
  return binding;
}

Binder::Found Binder::bind(Bindings& bindings, std::span<const Tensor> inputs, Stream stream) const {
  std::list<Binding>& recent = bindings.recent;
  if (!recent.empty() && fits(recent.front(), inputs)) return {recent.front(), false};
  if (Binding* found = find_recent(recent, [&](const Binding& each) { return fits(each, inputs); }))
    return {*found, true};

  Binding binding = fresh_binding(inputs);
  if (!bindings.error) {
    bindings.error = driver_.allocate_pinned(sizeof(IndexError));
    new (bindings.error.get()) IndexError;
  }
  // Every binding holds addresses in the arena, so all go if that moves, or fails to.
  std::list<Binding> earlier = std::exchange(recent, {});
  if (!bindings.arena.reserve(binding.arena.bytes, program_.arena_alignment, driver_, stream))
    recent = std::move(earlier);
  if (recent.size() == driver_.kept_bindings) recent.pop_back();
  return {recent.emplace_front(std::move(binding)), true};
}

BoundBlock& Binder::bind(Bindings& bindings, const Block& block, const Sizes& sizes, const Unrolling& unrolling) const {
  auto& entries = bindings.recent.front().blocks[&block];
  Ints key = sizes.of(block.late_symbols);
  if (unrolling.loop) key.push_back(unrolling.iterations);
  if (auto* found = find_recent(entries, [&](const auto& entry) { return entry.first == key; })) return found->second;
  BoundBlock bound = BlockBinder(*this, bindings, block, sizes, unrolling).bind();
  if (entries.size() == std::max(kept_for_each_block, driver_.kept_bindings)) entries.pop_back();
  return entries.emplace_front(std::move(key), std::move(bound)).second;
}

}  // namespace ferrule::runtime
