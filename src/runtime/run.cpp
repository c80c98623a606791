#include "runtime/run.hpp"

#include <algorithm>
#include <chrono>

#include "base/lists.hpp"
#include "runtime/guard_pages.hpp"
#include "runtime/host_functions.hpp"
#include "runtime/profile.hpp"

namespace ferrule::runtime {

void raise_index_error(const Program& program, const IndexError& error) {
  if (error.site_plus_one == 0) return;
  if (error.site_plus_one == loop_cut_short) {
    fail<DeviceError>(
        "the device's driver ended a long loop early, so the results are wrong. Lavapipe 26 does not: upgrade Mesa, or "
        "use device=cpu");
  }
  const std::string& source = program.sites.at(error.site_plus_one - 1);
  fail<InputError>("{}{}index {} is out of range for an axis of size {}", source, source.empty() ? "" : ": ",
                   error.index, error.extent);
}

Run::Run(const Executor& executor, Workspace& workspace, std::span<const Tensor> inputs, const RunContext& context)
    : executor_(executor),
      program_(executor.program),
      driver_(executor.driver),
      workspace_(workspace),
      slots_(workspace.slots),
      // A block defines no symbols, so a straight program needs no copy to add them to.
      sizes_(executor.is_straight ? workspace.binding().sizes : workspace.sizes = workspace.binding().sizes),
      inputs_(inputs),
      context_(context) {}

void Run::execute(const Steps& steps) {
  for (const Step& step : steps) {
    std::visit(
        Overloaded{
            [&](const Block& block) { run_block(block); },
            [&](const Copy& copy) { run_copy(copy, std::ranges::count(step.releases, copy.from.buffer) > 0); },
            [&](const Call& call) { run_call(call); },
            [&](const Branch& branch) { execute(read(branch.condition) ? branch.then_steps : branch.else_steps); },
            [&](const Loop& loop) { run_loop(loop); },
        },
        step.action);
    for (const int buffer : step.releases) slots_[buffer] = {};
  }
}

Tensor Run::take_late_output(int buffer) {
  const sym::Type& type = program_.outputs[program_.buffers[buffer].position].type;
  const Ints shape = sizes_.of(type.shape);
  provide(buffer, 0);  // Nothing has written an empty one.
  const Slot slot = std::exchange(slots_[buffer], {});
  return {type.dtype, shape, slot.data, slot.owner, driver_.device};
}

void Run::run_block(const Block& block) {
  BoundBlock& bound = executor_.binder.bind(workspace_.bindings, block, sizes_);
  prepare(bound);
  launch(bound);
}

void Run::prepare(BoundBlock& bound) {
  workspace_.needed_scratch_bytes = std::max(workspace_.needed_scratch_bytes, bound.scratch_bytes);
  workspace_.scratch.reserve(bound.scratch_bytes, program_.arena_alignment, driver_, context_.stream);
  for (const auto& [buffer, bytes] : bound.late_buffers) provide(buffer, bytes);
  for (const auto& [dispatch, argument, buffer, offset] : bound.patches) {
    const Int address = address_of(buffer == in_scratch ? workspace_.scratch.start() : slots_[buffer].data) + offset;
    if (std::exchange(bound.dispatches[dispatch].addresses[argument], address) != address)
      bound.commands->set_address(dispatch, argument, address);
  }
}

void Run::launch(BoundBlock& bound) {
  std::byte* const scratch = workspace_.scratch.start() + bound.commands_offset;
  workspace_.has_written_state |= bound.writes_state;
  if (context_.profile) {
    const std::size_t first = context_.profile->size();
    // Before the launches, since measuring the device's limits would empty its caches.
    for (const Dispatch& dispatch : bound.dispatches)
      context_.profile->push_back(profile_of(program_, dispatch, sizes_, executor_.settings.limits));
    for (std::size_t i = first; const double seconds : bound.commands->launch_timed(context_.stream, scratch))
      (*context_.profile)[i++].seconds = seconds;
  } else if (!std::exchange(bound.has_run, true) && (executor_.settings.tuner || executor_.rehearses)) {
    launch_for_first_time(bound);
  } else if (workspace_.awaits_only_checks && executor_.is_straight && bound.early_checks > 0) {
    workspace_.awaits_only_checks = !bound.commands->launch_and_wait_for(bound.early_checks, context_.stream, scratch);
  } else {
    bound.commands->launch(context_.stream, scratch);
  }
  if (driver_.is_host()) raise_index_error(program_, workspace_.index_error());
}

/// One by one, so that each is tuned or rehearsed on real data.
void Run::launch_for_first_time(BoundBlock& bound) {
  const Tuner* tuner = executor_.settings.tuner.get();
  for (std::size_t i = 0; i < bound.dispatches.size(); ++i) {
    const Dispatch& dispatch = bound.dispatches[i];
    if (tuner) tune(bound, i);
    if (executor_.rehearses) rehearse(driver_, *bound.commands, i, dispatch.addresses, dispatch.bytes, context_.stream);
    bound.commands->launch_one(i, context_.stream, workspace_.scratch.start() + bound.commands_offset);
  }
  if (tuner) tuner->show_progress(1, 1);
}

void Run::tune(BoundBlock& bound, std::size_t number) {
  const Tuner& tuner = *executor_.settings.tuner;
  const Dispatch& dispatch = bound.dispatches[number];
  tuner.show_progress(number, bound.dispatches.size());
  if (!dispatch.is_repeatable || bound.commands->choices(number).size() < 2) return;
  const Kernel& kernel = program_.kernels[dispatch.launch->kernel];
  const auto written = std::ranges::find_if(kernel.uses, &Kernel::Use::stores) - kernel.uses.begin();
  const Buffer& buffer = program_.buffers[dispatch.launch->buffers[written]];
  const Tensor output(buffer.dtype, {sizes_.of(buffer.elements)}, reinterpret_cast<void*>(dispatch.addresses[written]),
                      nullptr, driver_.device);
  Ints extents;
  for (const Expr& extent : kernel.extents) extents.push_back(evaluate_for(extent, dispatch.scalars));
  tuner.tune(*bound.commands, number, extents, output, context_.stream);
}

void Run::run_copy(const Copy& step, bool is_last_use) {
  const auto& [from, to] = step;
  const Ints shape = sizes_.of(from.shape);
  if (from.buffer == to.buffer) {
    settle(to, shape);
  } else if (is_last_use) {
    hand_over(to, shape, slots_[from.buffer]);
  } else {
    hand_over(to, shape, {slots_[from.buffer].data});
  }
}

void Run::run_call(const Call& call) {
  std::vector<Tensor> operands;
  bool must_wait = false;
  for (const Operand& operand : call.operands) operands.push_back(on_host(operand, must_wait));
  if (must_wait) wait();

  const auto start = std::chrono::steady_clock::now();
  const Tensor result = call_host_function(call.function, operands, call.source);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (context_.profile) context_.profile->push_back({.kernel = host_step_info(call.source), .seconds = time.count()});

  ensure(result.dtype() == program_.buffers[call.result.buffer].dtype, "a call's result is not of its declared type");
  const auto owner = driver_.is_host() ? result.owner() : nullptr;
  hand_over(call.result, result.shape(), {result.data(), owner, static_cast<Int>(result.bytes())});
}

void Run::note_write_to(int buffer) {
  workspace_.has_written_state |= program_.buffers[buffer].kind == Buffer::Kind::state;
}

void Run::provide(int buffer, Int bytes) {
  Slot& slot = slots_[buffer];
  if (!program_.buffers[buffer].is_late || (slot.owner && bytes <= slot.bytes)) return;
  slot = {};
  const Memory memory = driver_.allocate_on(context_.stream, bytes);
  slot = {memory.get(), memory, bytes};
}

Int Run::settle(const Operand& to, const Ints& shape) {
  ensure(shape.size() == to.shape.size(), "a step's result is not of its declared rank");
  for (const int axis : to.defined_axes) sizes_.define(to.shape[axis], shape[axis]);
  if (const Ints declared = sizes_.of(to.shape); declared != shape)
    fail<InputError>("a call, a branch or a loop gives the shape {} where {} is needed", shape, declared);
  return static_cast<Int>(Tensor(program_.buffers[to.buffer].dtype, shape, nullptr).bytes());
}

void Run::hand_over(const Operand& to, const Ints& shape, Slot value) {
  const Int bytes = settle(to, shape);
  if (program_.buffers[to.buffer].is_late && value.owner) {
    slots_[to.buffer] = std::move(value);
    return;
  }
  note_write_to(to.buffer);
  provide(to.buffer, bytes);
  copy(slots_[to.buffer].data, value.data, bytes);
}

Tensor Run::on_host(const Operand& operand, bool& must_wait) {
  const Buffer& buffer = program_.buffers[operand.buffer];
  Ints shape = sizes_.of(operand.shape);
  if (driver_.is_host()) return {buffer.dtype, std::move(shape), slots_[operand.buffer].data};
  if (buffer.kind == Buffer::Kind::input && inputs_[buffer.position].device() == Device())
    return {buffer.dtype, std::move(shape), inputs_[buffer.position].data()};
  Tensor copied(buffer.dtype, std::move(shape));
  copy(copied.data(), slots_[operand.buffer].data, static_cast<Int>(copied.bytes()));
  must_wait = true;
  return copied;
}

Int Run::read(const ScalarOperand& scalar) {
  if (scalar.buffer == no_buffer) return sizes_.of(scalar.value);
  bool must_wait = false;
  const Tensor value = on_host({scalar.buffer}, must_wait);
  if (must_wait) wait();
  return element(value, 0).integer;
}

void Run::wait() {
  driver_.wait(context_.stream);
  raise_index_error(program_, workspace_.index_error());
}

void Run::copy(void* to, const void* from, Int bytes) const {
  driver_.copy(to, from, {static_cast<std::size_t>(bytes)}, context_.stream);
}

}  // namespace ferrule::runtime
