#include "runtime/executor.hpp"

#include <algorithm>
#include <atomic>

#include "runtime/guard_pages.hpp"
#include "runtime/run.hpp"

namespace ferrule::runtime {
namespace {

// The allocator keeps smaller blocks by itself.
constexpr std::size_t min_recycled_bytes = 128 << 10;

std::vector<bool> inputs_that_device_reads(const Program& program) {
  std::vector<bool> is_read(program.inputs.size());
  const auto note = [&](int number) {
    const Buffer& buffer = program.buffers[number];
    if (buffer.kind == Buffer::Kind::input) is_read[buffer.position] = true;
  };
  for_each_launch(program.steps, [&](const Launch& launch) { std::ranges::for_each(launch.buffers, note); });
  for_each_step(program.steps, [&](const Step& step) {
    if (const auto* copy = std::get_if<Copy>(&step.action)) note(copy->from.buffer);
  });
  for (const Donation& donation : program.donations) is_read[donation.input] = true;
  return is_read;
}

}  // namespace

void deliver(const Tensor& result, const Tensor& to, Stream stream) {
  if (result.data() == to.data() || result.bytes() == 0) return;
  const Driver& driver = driver_for(to.device() == Device() ? result.device() : to.device());
  const Driver::Use use(driver);
  driver.copy(to.data(), result.data(), {result.bytes()}, stream);
  if (to.device() != result.device()) driver.wait(stream);
}

Executor::Executor(const Program& loaded, Device device, LoadSettings chosen)
    : program(loaded),
      driver(driver_for(device)),
      settings(std::move(chosen)),
      binder(program, driver, settings.module),
      rehearses(uses_guard_pages()),
      is_straight(program.steps.size() == 1 && std::holds_alternative<Block>(program.steps.front().action)),
      device_reads_(inputs_that_device_reads(program)),
      may_write_to_host_(is_straight && !settings.tuner && std::ranges::none_of(program.kernels, &Kernel::is_atomic)),
      workspaces_(std::make_unique<Workspaces<Workspace>>()) {
  for (int number = 0; const Buffer& buffer : program.buffers) {
    if (buffer.kind < Buffer::Kind::constant) callers_buffers_.push_back(number);
    ++number;
  }
}

// Code and weights must not go while kernels still use them.
Executor::~Executor() { driver.wait_for_all(); }

std::vector<Tensor> Executor::run(std::span<const Tensor> inputs, std::span<const Tensor> states,
                                  const RunContext& context) const {
  const Driver::Use use(driver);
  const Workspaces<Workspace>::Loan loan(*workspaces_);
  Workspace& workspace = *loan;
  // The earlier stream may no longer exist, so this one cannot just be ordered after it.
  if (workspace.busy_on.value_or(context.stream) != context.stream) driver.wait_for_all();
  if (binder.bind(workspace.bindings, inputs, context.stream).has_changed) {
    workspace.recent_outputs.assign(program.outputs.size(), {});
    workspace.slots.clear();
  }
  if (workspace.slots.empty()) point_at_own_buffers(workspace);
  workspace.needed_scratch_bytes = 0;
  workspace.has_written_state = false;

  std::vector<Tensor> outputs = early_outputs(workspace, context);
  try {
    if (driver.is_host()) {
      run_steps(workspace, inputs, inputs, states, outputs, context);
    } else {
      run_with_transfers(workspace, inputs, states, outputs, context);
    }
  } catch (...) {
    driver.wait_for_all();
    workspace.index_error() = {};
    workspace.slots.clear();
    if (context.has_torn_state) *context.has_torn_state = workspace.has_written_state;
    throw;
  }
  loan.note_need(workspace.binding().needed_bytes + workspace.needed_scratch_bytes);
  return outputs;
}

void Executor::point_at_own_buffers(Workspace& workspace) const {
  if (!workspace.trim_on_release)
    workspace.trim_on_release = Memory(&workspace, [&driver = driver](void*) { driver.trim(); });
  workspace.slots.resize(program.buffers.size());
  for (std::size_t i = 0; i < program.buffers.size(); ++i) {
    const Buffer& buffer = program.buffers[i];
    void*& data = workspace.slots[i].data;
    if (buffer.kind == Buffer::Kind::constant) data = program.constants[buffer.position].value.data();
    if (buffer.kind == Buffer::Kind::temporary && !buffer.is_late)
      data = workspace.bindings.arena.start() + workspace.binding().arena.offsets[i];
  }
}

/// Late and donated ones are left empty.
std::vector<Tensor> Executor::early_outputs(Workspace& workspace, const RunContext& context) const {
  const bool is_zero_copy = !driver.is_host() && context.outputs_on == Device() && may_write_to_host_;
  if (!driver.is_host()) workspace.transfers.start_run(driver, settings.module.threads);
  const auto output_at = [&](std::size_t position) {
    const std::optional<Ints>& shape = workspace.binding().output_shapes[position];
    const DType dtype = program.outputs[position].type.dtype;
    if (!shape || std::ranges::count(program.donations, position, &Donation::output) > 0) return Tensor();
    std::optional<Tensor> placed;
    if (is_zero_copy) placed = workspace.transfers.zero_copy_output(dtype, *shape);
    if (context.allocate && context.outputs_on == driver.device) {
      placed = (*context.allocate)(position, dtype, *shape, driver.device);
      if (placed && (placed->device() != driver.device || address_of(placed->data()) % driver.alignment != 0))
        placed.reset();
    }
    if (placed) return std::move(*placed);
    return driver.is_host() ? recycled_output(workspace, position, *shape)
                            : driver.tensor_on(context.stream, dtype, *shape);
  };
  std::vector<Tensor> outputs;
  outputs.reserve(program.outputs.size());
  while (outputs.size() < program.outputs.size()) outputs.push_back(output_at(outputs.size()));
  return outputs;
}

/// The system would clear the pages of a large output in each run, which takes longer than most kernels. So the memory
/// of the last two is used again once the caller has let go of it.
Tensor Executor::recycled_output(Workspace& workspace, std::size_t position, const Ints& shape) const {
  std::array<Tensor, 2>& recent = workspace.recent_outputs[position];
  for (const Tensor& earlier : recent) {
    if (earlier.owner().use_count() != 1 || earlier.shape() != shape) continue;
    std::atomic_thread_fence(std::memory_order_acquire);
    return earlier;
  }
  Tensor output(program.outputs[position].type.dtype, shape);
  if (output.bytes() >= min_recycled_bytes) recent = {output, recent[0]};
  return output;
}

void Executor::run_steps(Workspace& workspace, std::span<const Tensor> given, std::span<const Tensor> on_device,
                         std::span<const Tensor> states, std::vector<Tensor>& outputs,
                         const RunContext& context) const {
  for (const auto& [output, input] : program.donations) outputs[output] = on_device[input];
  const std::array<std::span<const Tensor>, 3> by_kind{on_device, outputs, states};
  for (const int number : callers_buffers_) {
    const Buffer& buffer = program.buffers[number];
    workspace.slots[number].data = by_kind.at(static_cast<std::size_t>(buffer.kind))[buffer.position].data();
  }
  Run run(*this, workspace, given, context);
  run.execute(program.steps);
  if (is_straight) return;
  for (const int number : callers_buffers_) {
    if (program.buffers[number].is_late) outputs[program.buffers[number].position] = run.take_late_output(number);
  }
}

void Executor::run_with_transfers(Workspace& workspace, std::span<const Tensor> inputs, std::span<const Tensor> states,
                                  std::vector<Tensor>& outputs, const RunContext& context) const {
  const bool returns_to_host = context.outputs_on == Device();
  Transfers& transfers = workspace.transfers;
  workspace.busy_on = context.stream;
  // A training step has hundreds of inputs, and the GPU idles while their descriptions are copied.
  std::vector<Tensor> moved;
  if (!std::ranges::all_of(inputs, [&](const Tensor& input) { return transfers.is_in_place(input); }))
    moved = transfers.to_device(inputs, device_reads_, returns_to_host, context.stream);
  const std::span<const Tensor> on_device = moved.empty() ? inputs : moved;
  // The run is left in flight unless the host has something to read back, or has lent memory to it.
  const bool may_leave = !returns_to_host && !transfers.has_lent_memory();
  workspace.awaits_only_checks = may_leave && !program.sites.empty();
  run_steps(workspace, inputs, on_device, states, outputs, context);
  if (may_leave && !workspace.awaits_only_checks) return raise_index_error(program, workspace.index_error());
  if (returns_to_host) {
    std::vector<Tensor> copies;
    for (const Tensor& output : outputs) copies.push_back(recycled_output(workspace, copies.size(), output.shape()));
    transfers.to_host(outputs, copies, context.stream);
    outputs = std::move(copies);
  } else {
    driver.wait(context.stream);
  }
  workspace.busy_on.reset();
  raise_index_error(program, workspace.index_error());
}

}  // namespace ferrule::runtime
