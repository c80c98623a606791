#include "codegen/cuda/executable.hpp"

#include <algorithm>
#include <cstring>
#include <list>
#include <map>

#include "codegen/cuda/regions.hpp"
#include "kernel/arena.hpp"
#include "runtime/guard_pages.hpp"
#include "runtime/workspaces.hpp"

namespace ferrule::cuda {
namespace {

using lir::Buffer;

// Kernels read 16 bytes at a time.
constexpr std::uintptr_t input_alignment = 16;
// Each set of input shapes has a graph. The least recently used ones go.
constexpr std::size_t max_bindings = 64;
// A graph costs more to launch than this many kernels do.
constexpr std::size_t max_direct_launches = 2;
// Larger tensors are not worth holding pinned memory for: the driver stages them as fast.
constexpr std::size_t max_staged_bytes = std::size_t{16} << 20;

// Small host inputs go to the GPU in one copy, and kernels write small outputs straight to the host. Each has a fixed
// place in a mailbox, so that a graph's arguments stay as they are.
constexpr std::size_t mailbox_bytes = 32 << 10;
constexpr std::size_t max_mailed_output_bytes = 256;

/// Everything that follows from one set of input shapes.
struct Binding {
  std::vector<Tensor> input_types;
  ir::Sizes sizes;
  std::vector<Ints> output_shapes;
  std::vector<Launch> launches;
  std::vector<const lir::Step*> steps;  ///< For each launch. Steps with nothing to do have none.
  /// Arguments that point at the caller's tensors.
  struct Patch {
    std::size_t launch;
    std::size_t argument;
    const Buffer* buffer;
  };
  std::vector<Patch> patches;
  std::optional<LaunchGraph> graph;
  Int needed_bytes = 0;  ///< For the arena, the inputs and the outputs.
  bool is_tuned = false;
  bool is_rehearsed = false;
};

struct Workspace {
  std::list<Binding> bindings;  ///< The most recent first.
  Resource arena;
  Int arena_bytes = 0;
  Resource staging;
  std::size_t staging_bytes = 0;
  Resource error;
  Resource host_mailbox;  ///< Inputs, then outputs.
  Resource device_mailbox;
  std::optional<Handle> busy_on;  ///< The stream of a run that may not have finished.
  Resource farewell;              ///< Destroyed first: it waits for that run, and gives the pool's spare memory back.
};

Int word(const void* address) { return reinterpret_cast<Int>(address); }

class CudaExecutable final : public runtime::Executable {
 public:
  CudaExecutable(const runtime::Stretch& stretch, Placement placement)
      : placement_(std::move(placement)),
        gpu_(placement_.gpu),
        program_(stretch.program),
        constants_(stretch.constants) {
    const Gpu::Use use(gpu_);
    for (const auto& schedules : stretch.on_gpu) {
      LoadedKernel& kernel = kernels_.emplace_back(
          LoadedKernel{program_.kernels[kernels_.size()], schedules, {}, placement_.compiled_for >= 90});
      for (const runtime::GpuSchedule& schedule : schedules) {
        kernel.functions.push_back(
            &schedule == schedules.data() || schedule.shared_bytes <= gpu_.shared_bytes ? load(schedule) : nullptr);
      }
    }
  }

  // Modules and weights must not go while kernels still use them.
  ~CudaExecutable() override { gpu_.finish_all(); }

  std::vector<Tensor> run(std::span<const Tensor> given, std::span<Tensor> states,
                          const runtime::RunContext& context) const override {
    const Gpu::Use use(gpu_);
    const runtime::Workspaces<Workspace>::Loan loan(workspaces_);
    Workspace& workspace = *loan;
    const Handle stream = context.stream;
    if (workspace.busy_on.value_or(stream) != stream) driver().synchronize_device();
    workspace.busy_on = stream;
    Binding& binding = binding_for(workspace, given);
    loan.note_need(binding.needed_bytes);

    const bool returns_to_host = context.outputs_on.kind == Device::Kind::cpu;
    std::vector<Tensor> outputs = fresh_outputs(workspace, binding, returns_to_host, stream);
    std::byte* staging = staging_for(workspace, given, returns_to_host ? std::span(outputs) : std::span<Tensor>());
    const std::vector<Tensor> inputs = on_device(mailed(workspace, given, returns_to_host, stream), staging, stream);
    for (const auto& [output, input] : program_.donors) outputs[output] = inputs[input];
    point_at(binding, inputs, outputs, states);
    if (placement_.tuner && !binding.is_tuned) tune(binding, stream);

    if (context.profile) {
      profile(binding, stream, *context.profile);
    } else if (uses_guard_pages_ && !std::exchange(binding.is_rehearsed, true)) {
      run_with_rehearsals(binding, stream);
    } else if (placement_.uses_graphs && binding.launches.size() > max_direct_launches) {
      if (!binding.graph) binding.graph.emplace(gpu_, binding.launches);
      binding.graph->replay(stream);
    } else {
      for (const Launch& launch : binding.launches) enqueue(launch, stream);
    }

    // The run is left in flight unless the host has something to read back, or has lent memory to it.
    const bool has_host_input = std::ranges::count(given, Device(), &Tensor::device) > 0 && staging;
    if (returns_to_host) {
      to_host(outputs, staging, stream);
    } else if (has_host_input || !program_.sites.empty()) {
      driver().synchronize(stream);
    } else {
      return outputs;
    }
    workspace.busy_on.reset();
    runtime::raise_index_error(program_, *static_cast<lir::IndexError*>(workspace.error.get()));
    return outputs;
  }

 private:
  Handle load(const runtime::GpuSchedule& schedule) {
    constexpr int max_dynamic_shared_attribute = 8;
    constexpr int shared_carveout_attribute = 9;
    const bool is_native = runs_cubins_for(gpu_, placement_.compiled_for);
    Handle handle = nullptr;
    load_module(&handle, is_native ? schedule.cubin : schedule.ptx);
    modules_.push_back(gpu_.own(handle, driver().unload_module));
    driver().find_function(&handle, handle, "kernel");
    driver().set_function_attribute(handle, max_dynamic_shared_attribute, schedule.shared_bytes);
    // Two kernels share a core only if they agree on how its memory is divided.
    if (program_.steps.size() > 1) driver().set_function_attribute(handle, shared_carveout_attribute, 100);
    return handle;
  }

  static std::size_t mailbox_room(const Tensor& tensor) { return (tensor.bytes() + 255) / 256 * 256; }

  std::vector<Tensor> fresh_outputs(const Workspace& workspace, const Binding& binding, bool returns_to_host,
                                    Handle stream) const {
    std::vector<Tensor> outputs;
    for (std::size_t i = 0, used = 0; i < program_.outputs.size(); ++i) {
      const Tensor place(program_.outputs[i].type.dtype, binding.output_shapes[i],
                         static_cast<std::byte*>(workspace.host_mailbox.get()) + mailbox_bytes + used);
      const bool is_mailed = returns_to_host && !placement_.tuner && !updates_atomically_ &&
                             place.bytes() <= max_mailed_output_bytes && used < mailbox_bytes;
      outputs.push_back(is_mailed ? place : gpu_.tensor(place.dtype(), place.shape(), stream));
      used += is_mailed ? mailbox_room(place) : 0;
    }
    return outputs;
  }

  /// An output that stays on the GPU may be a donated input, which must then outlast the mailbox's next use.
  std::vector<Tensor> mailed(const Workspace& workspace, std::span<const Tensor> given, bool returns_to_host,
                             Handle stream) const {
    std::vector<Tensor> inputs(given.begin(), given.end());
    std::size_t used = 0;
    for (Tensor& input : inputs) {
      if (!returns_to_host || input.device() != Device() || input.bytes() == 0 || used + input.bytes() > mailbox_bytes)
        continue;
      std::memcpy(static_cast<std::byte*>(workspace.host_mailbox.get()) + used, input.data(), input.bytes());
      input = {input.dtype(),
               input.shape(),
               static_cast<std::byte*>(workspace.device_mailbox.get()) + used,
               nullptr,
               {Device::Kind::cuda, gpu_.index}};
      used += mailbox_room(input);
    }
    if (used > 0) driver().copy(workspace.device_mailbox.get(), workspace.host_mailbox.get(), used, stream);
    return inputs;
  }

  static bool is_staged(const Tensor& tensor) { return tensor.bytes() <= max_staged_bytes; }

  /// Null if nothing passes between the host and the GPU.
  std::byte* staging_for(Workspace& workspace, std::span<const Tensor> inputs, std::span<const Tensor> returned) const {
    std::size_t bytes = 0;
    for (const Tensor& input : inputs)
      bytes += input.device() == Device() ? std::min(input.bytes(), max_staged_bytes) : 0;
    for (const Tensor& output : returned) bytes += is_staged(output) ? output.bytes() : 0;
    if (bytes > workspace.staging_bytes) {
      workspace.staging = gpu_.allocate_pinned(std::bit_ceil(bytes));
      workspace.staging_bytes = std::bit_ceil(bytes);
    }
    return bytes > 0 ? static_cast<std::byte*>(workspace.staging.get()) : nullptr;
  }

  std::vector<Tensor> on_device(std::vector<Tensor> inputs, std::byte*& staging, Handle stream) const {
    for (Tensor& input : inputs) {
      const bool is_on_host = input.device() == Device();
      if (input.bytes() == 0 || (!is_on_host && reinterpret_cast<std::uintptr_t>(input.data()) % input_alignment == 0))
        continue;
      const void* from = input.data();
      if (is_on_host && is_staged(input)) {
        from = std::memcpy(staging, from, input.bytes());
        staging += input.bytes();
      }
      input = gpu_.tensor(input.dtype(), input.shape(), stream);
      driver().copy(input.data(), from, input.bytes(), stream);
    }
    return inputs;
  }

  static void to_host(std::vector<Tensor>& outputs, std::byte* staging, Handle stream) {
    std::vector<Tensor> copies;
    std::vector<const void*> waiting_at;
    for (const Tensor& output : outputs) {
      const Tensor& copy = copies.emplace_back(output.dtype(), output.shape());
      const bool has_arrived = output.device() == Device() || output.bytes() == 0;
      void* place = has_arrived         ? output.data()
                    : is_staged(output) ? std::exchange(staging, staging + output.bytes())
                                        : copy.data();
      if (!has_arrived) driver().copy(place, output.data(), output.bytes(), stream);
      waiting_at.push_back(place);
    }
    driver().synchronize(stream);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (copies[i].bytes() > 0 && waiting_at[i] != copies[i].data())
        std::memcpy(copies[i].data(), waiting_at[i], copies[i].bytes());
    }
    outputs = std::move(copies);
  }

  static void point_at(Binding& binding, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                       std::span<const Tensor> states) {
    std::vector<std::size_t> changed;
    for (const auto& [launch, argument, buffer] : binding.patches) {
      const std::span tensors = buffer->kind == Buffer::Kind::input    ? inputs
                                : buffer->kind == Buffer::Kind::output ? outputs
                                                                       : states;
      const Int address = word(tensors[buffer->position].data());
      if (std::exchange(binding.launches[launch].arguments[argument], address) == address) continue;
      if (changed.empty() || changed.back() != launch) changed.push_back(launch);
    }
    for (const std::size_t launch : changed) {
      if (binding.graph) binding.graph->update(launch, binding.launches[launch]);
    }
  }

  /// Whether running a step again changes nothing.
  bool is_repeatable(const lir::Step& step) const {
    const lir::Kernel& kernel = program_.kernels[step.kernel];
    const int written = step.buffers[kernel.store.access.buffer];
    return program_.buffers[written].kind != Buffer::Kind::state && std::ranges::count(step.buffers, written) == 1 &&
           !kernel.store.combine;
  }

  /// Runs the steps, so that each is timed on real data, but leaves the states alone.
  void tune(Binding& binding, Handle stream) const {
    for (std::size_t i = 0; i < binding.launches.size(); ++i) {
      placement_.tuner->show_progress(i, binding.launches.size());
      const lir::Step& step = *binding.steps[i];
      const lir::Kernel& kernel = program_.kernels[step.kernel];
      const Buffer& written = program_.buffers[step.buffers[kernel.store.access.buffer]];
      if (written.kind == Buffer::Kind::state ||
          (written.kind == Buffer::Kind::output && program_.donors.contains(written.position)))
        break;
      Launch& launch = binding.launches[i];
      const LoadedKernel& loaded = kernels_[step.kernel];
      const Ints sizes = binding.sizes.of(step.sizes);
      const std::vector<Choice> choices = rank_choices(loaded, sizes, gpu_.cores);
      if (choices.size() > 1 && is_repeatable(step)) {
        const Tensor output(written.dtype, {binding.sizes.of(written.elements)},
                            reinterpret_cast<void*>(launch.arguments[kernel.store.access.buffer]), nullptr,
                            {Device::Kind::cuda, gpu_.index});
        configure(launch, loaded, placement_.tuner->choose(gpu_, loaded, choices, sizes, launch, output, stream),
                  sizes);
      }
      enqueue(launch, stream);
    }
    placement_.tuner->show_progress(1, 1);
    binding.is_tuned = true;
  }

  void run_with_rehearsals(const Binding& binding, Handle stream) const {
    thread_local std::map<int, std::vector<Bytes>> blocks;
    const runtime::GuardedDevice device{
        [&](std::size_t bytes) { return gpu_.allocate_between_guards(bytes); },
        [&](void* to, const void* from, std::size_t bytes) { driver().copy(to, from, bytes, stream); },
        input_alignment};
    for (std::size_t i = 0; const Launch& launch : binding.launches) {
      const Ints bytes = runtime::buffer_bytes_of(program_, *binding.steps[i++], binding.sizes);
      runtime::rehearse(device, blocks[gpu_.index], launch.arguments, bytes, [&](const Ints& moved) {
        enqueue({launch.function, launch.shape, launch.cluster, false, moved}, stream);
        driver().synchronize(stream);
      });
      enqueue(launch, stream);
    }
  }

  void profile(const Binding& binding, Handle stream, std::vector<KernelProfile>& kernels) const {
    for (std::size_t i = 0; i < binding.launches.size(); ++i) {
      kernels.push_back(runtime::describe_step(program_, *binding.steps[i], binding.sizes, placement_.limits));
      kernels.back().seconds = seconds_for(gpu_, binding.launches[i], stream);
    }
  }

  void add_launch(Binding& binding, const lir::Step& step, const lir::ArenaPlan& arena,
                  const Workspace& workspace) const {
    const lir::Kernel& kernel = program_.kernels[step.kernel];
    const LoadedKernel& loaded = kernels_[step.kernel];
    const Ints sizes = binding.sizes.of(step.sizes);
    if (runtime::writes_nothing(kernel, sizes)) return;
    for (const Expr& extent : kernel.extents) {
      if (kernel.streams.empty() || runtime::evaluate_for(extent, sizes) <= INT32_MAX / 2) continue;
      fail<InputError>("{}: on a GPU, a product may have at most 2^30 rows, columns or terms", step.sources.front());
    }
    const Int start = word(workspace.arena.get()) + (-word(workspace.arena.get()) & (program_.arena_alignment - 1));
    Launch launch;
    configure(launch, loaded, rank_choices(loaded, sizes, gpu_.cores).front(), sizes);
    for (const int number : step.buffers) {
      const Buffer& buffer = program_.buffers[number];
      if (buffer.kind < Buffer::Kind::constant)
        binding.patches.push_back({binding.launches.size(), launch.arguments.size(), &buffer});
      launch.arguments.push_back(buffer.kind == Buffer::Kind::constant ? word(constants_[buffer.position].value.data())
                                                                       : start + arena.offsets[number]);
    }
    if (loaded.schedules.front().is_interpreted) {
      describe_region(launch.arguments, *kernel.region, sizes);
    } else {
      launch.arguments.insert(launch.arguments.end(), sizes.begin(), sizes.end());
      launch.arguments.insert(launch.arguments.end(), {word(workspace.error.get()), step.first_site});
    }
    binding.launches.push_back(std::move(launch));
    binding.steps.push_back(&step);
  }

  Binding& binding_for(Workspace& workspace, std::span<const Tensor> inputs) const {
    std::list<Binding>& bindings = workspace.bindings;
    const auto fits = [&](const Binding& binding) {
      return std::ranges::equal(binding.input_types, inputs, runtime::has_same_type);
    };
    if (const auto found = std::ranges::find_if(bindings, fits); found != bindings.end()) {
      bindings.splice(bindings.begin(), bindings, found);
      return bindings.front();
    }
    Binding binding{runtime::types_of(inputs), ir::Sizes(program_.inputs, inputs, program_.requirements)};
    for (const ir::Port& output : program_.outputs)
      binding.output_shapes.push_back(binding.sizes.of(output.type.shape));
    const lir::ArenaPlan arena = lir::plan_arena(program_, binding.sizes, program_.arena_alignment);
    binding.needed_bytes = arena.bytes;
    for (const Buffer& buffer : program_.buffers) {
      if (buffer.kind == Buffer::Kind::input || buffer.kind == Buffer::Kind::output)
        binding.needed_bytes += binding.sizes.of(buffer.bytes());
    }
    if (arena.bytes > workspace.arena_bytes) {
      // Every graph holds addresses in the old arena.
      driver().synchronize(*workspace.busy_on);
      bindings.clear();
      workspace.arena_bytes = 0;
      workspace.arena.reset();
      workspace.arena = gpu_.allocate(arena.bytes + program_.arena_alignment);
      workspace.arena_bytes = arena.bytes;
    }
    if (!workspace.error) {
      workspace.host_mailbox = gpu_.allocate_pinned(2 * mailbox_bytes);
      workspace.device_mailbox = gpu_.allocate(mailbox_bytes);
      workspace.error = gpu_.allocate_pinned(sizeof(lir::IndexError));
      new (workspace.error.get()) lir::IndexError;
      workspace.farewell = Resource(nullptr, [&gpu = gpu_](void*) { gpu.release_spare_memory(); });
    }
    for (const lir::Step& step : program_.steps) add_launch(binding, step, arena, workspace);
    if (bindings.size() == max_bindings) bindings.pop_back();
    return bindings.emplace_front(std::move(binding));
  }

  const Placement placement_;
  const Gpu& gpu_;
  const lir::Program& program_;
  const std::vector<runtime::Constant>& constants_;
  const bool updates_atomically_ =
      std::ranges::any_of(program_.kernels, [](const lir::Kernel& kernel) { return kernel.store.combine.has_value(); });
  const bool uses_guard_pages_ = runtime::uses_guard_pages();
  std::vector<LoadedKernel> kernels_;
  std::vector<Resource> modules_;
  mutable runtime::Workspaces<Workspace> workspaces_;
};

}  // namespace

std::unique_ptr<runtime::Executable> make_executable(const runtime::Stretch& stretch, Placement placement) {
  return std::make_unique<CudaExecutable>(stretch, std::move(placement));
}

}  // namespace ferrule::cuda
