#include "codegen/cpu/executable.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/memory.hpp"
#include "kernel/arena.hpp"
#include "runtime/guard_pages.hpp"
#include "runtime/workspaces.hpp"

namespace ferrule::cpu {
namespace {

using lir::Buffer;

constexpr Int cache_line = 64;
// A thread's share must be worth the cache misses of handing it over.
constexpr Int min_cycles_per_thread = 6000;
// Waking the pool for a whole run costs more still.
constexpr Int min_cycles_for_pool = 60'000;
// Tasks are claimed in about this many pieces for each thread, which leaves some to be taken over.
constexpr Int claims_per_thread = 16;
// The allocator keeps smaller blocks by itself.
constexpr std::size_t min_recycled_bytes = 128 << 10;

/// Everything that follows from one set of input shapes.
struct Workspace {
  std::optional<std::vector<Tensor>> bound_to;  ///< Only their types and shapes.
  ir::Sizes sizes;
  std::vector<Ints> output_shapes;
  std::vector<std::array<Tensor, 2>> recent_outputs;
  Ints arguments;
  /// Arguments that point at the caller's tensors, each with its buffer.
  std::vector<std::pair<std::size_t, const Buffer*>> patches;
  std::vector<runtime::Work> steps;
  std::vector<runtime::Counter> counters;
  int threads = 1;
  std::shared_ptr<std::byte> memory;
  Int capacity = 0;
  Int needed_bytes = 0;
  std::byte* scratch = nullptr;
  Int scratch_bytes = 0;
  lir::IndexError error;
};

Int word(const void* address) { return reinterpret_cast<Int>(address); }

class CpuExecutable final : public runtime::Executable {
 public:
  CpuExecutable(const runtime::Stretch& stretch, int threads, runtime::LimitsFor limits)
      : program_(stretch.program),
        kernels_(stretch.on_cpu),
        constants_(stretch.constants),
        threads_(threads),
        limits_(std::move(limits)) {}

  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<Tensor> states,
                          const runtime::RunContext& context) const override {
    const runtime::Workspaces<Workspace>::Loan loan(workspaces_);
    Workspace& workspace = *loan;
    const bool has_new_sizes =
        !workspace.bound_to || !std::ranges::equal(*workspace.bound_to, inputs, runtime::has_same_type);
    if (has_new_sizes) bind(workspace, inputs);
    loan.note_need(workspace.needed_bytes);

    std::vector<Tensor> outputs;
    outputs.reserve(program_.outputs.size());
    for (std::size_t i = 0; i < program_.outputs.size(); ++i) {
      if (const auto donor = program_.donors.find(static_cast<int>(i)); donor != program_.donors.end()) {
        outputs.push_back(inputs[donor->second]);
        continue;
      }
      const auto given = context.allocate
                             ? (*context.allocate)(i, program_.outputs[i].type.dtype, workspace.output_shapes[i], {})
                             : std::nullopt;
      outputs.push_back(given ? *given : fresh_output(workspace, i));
    }
    for (const auto& [argument, buffer] : workspace.patches) {
      const std::span<const Tensor> tensors = buffer->kind == Buffer::Kind::input    ? inputs
                                              : buffer->kind == Buffer::Kind::output ? std::span<const Tensor>(outputs)
                                                                                     : states;
      workspace.arguments[argument] = word(tensors[buffer->position].data());
    }
    if (context.profile) {
      profile(workspace, *context.profile);
    } else if (has_new_sizes && uses_guard_pages_) {
      run_with_rehearsals(workspace);
    } else {
      runtime::run_steps(workspace.steps, workspace.threads, workspace.scratch, workspace.scratch_bytes);
    }
    runtime::raise_index_error(program_, workspace.error);
    return outputs;
  }

 private:
  /// The system would clear the pages of a large output in each run, which takes longer than most kernels. So the
  /// memory of the last two is used again once the caller has let go of it.
  Tensor fresh_output(Workspace& workspace, std::size_t position) const {
    std::array<Tensor, 2>& recent = workspace.recent_outputs[position];
    for (const Tensor& earlier : recent) {
      if (earlier.owner().use_count() != 1) continue;
      std::atomic_thread_fence(std::memory_order_acquire);
      return earlier;
    }
    Tensor output(program_.outputs[position].type.dtype, workspace.output_shapes[position]);
    if (output.bytes() >= min_recycled_bytes) recent = {output, recent[0]};
    return output;
  }

  void profile(Workspace& workspace, std::vector<KernelProfile>& kernels) const {
    const std::size_t first = kernels.size();
    for (const lir::Step& step : program_.steps)
      kernels.push_back(runtime::describe_step(program_, step, workspace.sizes, limits_));
    Ints clock(workspace.steps.size() + 1);
    runtime::run_steps(workspace.steps, workspace.threads, workspace.scratch, workspace.scratch_bytes, clock.data());
    for (std::size_t i = 0; i < workspace.steps.size(); ++i)
      kernels[first + i].seconds = 1e-9 * static_cast<double>(clock[i + 1] - clock[i]);
  }

  Ints parameters_of(const lir::Step& step, const Workspace& workspace) const {
    return ir::joined(workspace.sizes.of(step.sizes), {word(&workspace.error), step.first_site, threads_});
  }

  void share_out(Workspace& workspace) const {
    workspace.steps.clear();
    workspace.threads = 1;
    workspace.scratch_bytes = 0;
    double total_cycles = 0;
    std::size_t counters = 0;
    for (const lir::Step& step : program_.steps) {
      const runtime::CpuSchedule& kernel = kernels_[step.kernel];
      const Ints sizes = parameters_of(step, workspace);
      const Int tasks = runtime::writes_nothing(program_.kernels[step.kernel], sizes)
                            ? 0
                            : runtime::evaluate_for(kernel.tasks, sizes);
      const double cycles =
          static_cast<double>(tasks) * static_cast<double>(runtime::evaluate_for(kernel.cycles_per_task, sizes));
      const double worth =
          std::min({cycles / min_cycles_per_thread, static_cast<double>(tasks), static_cast<double>(threads_)});
      const int ways = kernel.is_serial ? 1 : std::max(static_cast<int>(worth), 1);
      const Int shared = std::min(runtime::evaluate_for(kernel.tasks_that_share, sizes), (tasks + ways - 1) / ways);
      const Int grain = ways == 1 ? tasks : std::max(tasks / (ways * claims_per_thread), shared);
      workspace.steps.push_back({kernel.function, nullptr, tasks, std::max<Int>(grain, 1), ways, nullptr});
      workspace.threads = std::max(workspace.threads, ways);
      const Int scratch = runtime::evaluate_for(kernel.scratch_bytes, sizes);
      workspace.scratch_bytes = std::max(workspace.scratch_bytes, (scratch + cache_line - 1) / cache_line * cache_line);
      total_cycles += cycles;
      counters += ways + 1;
    }
    if (workspace.counters.size() < counters) workspace.counters = std::vector<runtime::Counter>(counters);
    runtime::Counter* next = workspace.counters.data();
    for (runtime::Work& work : workspace.steps) {
      if (total_cycles < min_cycles_for_pool) work.ways = workspace.threads = 1;
      work.counters = std::exchange(next, next + work.ways + 1);
    }
  }

  void run_with_rehearsals(Workspace& workspace) const {
    thread_local std::vector<Bytes> blocks;
    for (std::size_t i = 0; const lir::Step& step : program_.steps) {
      const runtime::Work& work = workspace.steps[i++];
      const Ints parameters = parameters_of(step, workspace);
      // The scratch memory goes first, as one more buffer.
      const Ints arguments = ir::joined({word(workspace.scratch)},
                                        Ints(work.arguments, work.arguments + step.buffers.size() + parameters.size()));
      const Ints bytes = ir::joined({runtime::evaluate_for(kernels_[step.kernel].scratch_bytes, parameters)},
                                    runtime::buffer_bytes_of(program_, step, workspace.sizes));
      if (work.tasks == 0) continue;
      runtime::rehearse(runtime::guarded_host(), blocks, arguments, bytes, [&](const Ints& moved) {
        work.function(&moved[1], 0, work.tasks, reinterpret_cast<void*>(moved[0]));
      });
      runtime::run_steps({&work, 1}, workspace.threads, workspace.scratch, workspace.scratch_bytes);
    }
  }

  void bind(Workspace& workspace, std::span<const Tensor> inputs) const {
    workspace.bound_to.reset();
    workspace.sizes = ir::Sizes(program_.inputs, inputs, program_.requirements);
    workspace.output_shapes.clear();
    workspace.recent_outputs.assign(program_.outputs.size(), {});
    for (const ir::Port& output : program_.outputs)
      workspace.output_shapes.push_back(workspace.sizes.of(output.type.shape));
    share_out(workspace);
    const lir::ArenaPlan arena = lir::plan_arena(program_, workspace.sizes, program_.arena_alignment);
    const Int alignment = std::max(program_.arena_alignment, cache_line);
    workspace.needed_bytes = arena.bytes + workspace.scratch_bytes * workspace.threads + 2 * alignment;
    if (workspace.needed_bytes > workspace.capacity) {
      workspace.capacity = 0;
      workspace.memory.reset();
      workspace.memory = allocate(workspace.needed_bytes);
      workspace.capacity = workspace.needed_bytes;
    }
    const auto aligned = [&](std::byte* address) { return address + (-word(address) & (alignment - 1)); };
    std::byte* const start = aligned(workspace.memory.get());
    workspace.scratch = aligned(start + arena.bytes);

    Ints& arguments = workspace.arguments;
    arguments.clear();
    workspace.patches.clear();
    std::vector<std::size_t> starts;
    for (const lir::Step& step : program_.steps) {
      starts.push_back(arguments.size());
      for (const int number : step.buffers) {
        const Buffer& buffer = program_.buffers[number];
        if (buffer.kind < Buffer::Kind::constant) workspace.patches.emplace_back(arguments.size(), &buffer);
        arguments.push_back(word(buffer.kind == Buffer::Kind::constant ? constants_[buffer.position].value.data()
                                                                       : start + arena.offsets[number]));
      }
      std::ranges::copy(parameters_of(step, workspace), std::back_inserter(arguments));
    }
    for (std::size_t i = 0; i < starts.size(); ++i) workspace.steps[i].arguments = &arguments[starts[i]];
    workspace.bound_to = runtime::types_of(inputs);
  }

  const lir::Program& program_;
  const std::vector<runtime::CpuSchedule>& kernels_;
  const std::vector<runtime::Constant>& constants_;
  const int threads_;
  const runtime::LimitsFor limits_;
  const bool uses_guard_pages_ = runtime::uses_guard_pages();
  mutable runtime::Workspaces<Workspace> workspaces_;
};

}  // namespace

std::unique_ptr<runtime::Executable> make_executable(const runtime::Stretch& stretch, int threads,
                                                     runtime::LimitsFor limits) {
  return std::make_unique<CpuExecutable>(stretch, threads, std::move(limits));
}

}  // namespace ferrule::cpu
