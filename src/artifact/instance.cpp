#include "artifact/instance.hpp"

#include <algorithm>

#include "codegen/cpu/executable.hpp"
#include "codegen/cuda/executable.hpp"
#include "runtime/cores.hpp"
#include "runtime/preparation.hpp"
#include "runtime/stages.hpp"

namespace ferrule::artifact {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data()); };
  return start(a) < start(b) + b.bytes() && start(b) < start(a) + a.bytes();
}

runtime::Transfer transfer_for(Device device) {
  if (device.kind == Device::Kind::cpu) return [](const Tensor& tensor, Device, void*) { return tensor; };
  return [&gpu = cuda::Gpu::at(device.index)](const Tensor& tensor, Device to, void* stream) {
    return gpu.transfer(tensor, to, stream);
  };
}

void move_constants(runtime::Plan& plan, const cuda::Gpu& gpu) {
  std::vector<Tensor*> tensors;
  runtime::for_each_stretch(plan, [&](runtime::Stretch& stretch) {
    for (runtime::Constant& constant : stretch.constants) {
      if (stretch.on_cpu.empty()) tensors.push_back(&constant.value);
    }
  });
  gpu.move_here(tensors);
}

}  // namespace

std::size_t choose_plan(std::span<const runtime::Plan> plans, int gpu) {
  std::vector<std::string> reasons;
  for (const runtime::Plan& plan : plans) {
    std::string reason = obstacle_to(plan.processor);
    if (reason.empty() && plan.gpu_capability > 0 && cuda::Gpu::at(gpu).capability < plan.gpu_capability) {
      reason = fmt::format("the {} is sm_{}", cuda::Gpu::at(gpu).name, cuda::Gpu::at(gpu).capability);
    }
    if (reason.empty()) return reasons.size();
    reasons.push_back(fmt::format("{} ({})", plan.target(), reason));
  }
  fail<DeviceError>("this machine cannot run code for {}. The option 'target' takes a list",
                    fmt::join(reasons, " or for "));
}

Instance::Instance(runtime::Plan& loaded, const LoadSettings& settings)
    : plan(loaded),
      device(plan.gpu_capability > 0 ? Device{Device::Kind::cuda, settings.gpu} : Device()),
      transfer(transfer_for(device)),
      params(plan, device, transfer) {
  const int threads = settings.threads > 0 ? settings.threads : runtime::allowed_threads();
  const bool is_on_gpu = device != Device();
  if (is_on_gpu) move_constants(loaded, cuda::Gpu::at(device.index));
  const auto load = [&](const runtime::Stretch& stretch) {
    auto code = is_on_gpu ? cuda::make_executable(stretch, {cuda::Gpu::at(device.index), plan.gpu_capability,
                                                            settings.uses_graphs, settings.tuner, settings.limits})
                          : cpu::make_executable(stretch, threads, settings.limits);
    if (stretch.preparation.empty()) return code;
    return with_preparation(std::move(code), cpu::make_executable(stretch.preparation.front(), threads),
                            stretch.prepared_from, transfer, device);
  };
  for (const runtime::Sequence& sequence : plan.cases)
    executables_.push_back(runtime::load_stages(sequence, load, transfer, device));
}

const runtime::Executable& Instance::executable_for(std::span<const Tensor> inputs) const {
  const auto fits = [](const Tensor& input, const ir::Port& port) {
    return std::ranges::equal(input.shape(), port.type.shape,
                              [](Int size, Expr extent) { return extent.constant().value_or(size) == size; });
  };
  for (std::size_t i = 0; i + 1 < executables_.size(); ++i) {
    if (std::ranges::mismatch(inputs, plan.cases[i].ports, fits).in1 == inputs.end()) return *executables_[i];
  }
  return *executables_.back();
}

std::vector<Tensor> Instance::run(std::span<const Tensor> inputs, SessionState& state,
                                  runtime::RunContext context) const {
  for (std::size_t i = 0; i < std::min(inputs.size(), plan.inputs.size()); ++i) {
    if (inputs[i].device() == Device()) continue;
    if (inputs[i].device() != device) {
      fail<InputError>("input '{}' is on cuda:{}, and the model was compiled for another device", plan.inputs[i].name,
                       inputs[i].device().index);
    }
    context.outputs_on = device;
  }
  if (plan.check_constants) plan.check_constants();
  std::vector<Tensor> extended;
  if (!plan.params.empty() || !plan.donated_inputs.empty()) inputs = extended = with_params(inputs, context);
  const auto execute = [&](std::span<Tensor> states) {
    std::vector<Tensor> outputs = executable_for(inputs).run(inputs, states, context);
    if (plan.check_constants) plan.check_constants();
    outputs.resize(plan.outputs.size());  // Without `dce`, unused values follow them.
    return outputs;
  };
  if (plan.states.empty()) return execute({});

  const std::scoped_lock lock(state.mutex);
  if (state.tensors.empty()) state.tensors = zeroed_states(context.stream);
  return execute(state.tensors);
}

std::vector<Tensor> Instance::zeroed_states(void* stream) const {
  std::vector<Tensor> states;
  for (const auto& [name, type] : plan.states)
    states.push_back(transfer(zeroed_tensor(type.dtype, *ir::fixed_sizes(type.shape)), device, stream));
  return states;
}

std::vector<Tensor> Instance::with_params(std::span<const Tensor> inputs, runtime::RunContext& context) const {
  if (inputs.size() != plan.inputs.size())
    fail<InputError>("the model takes {} inputs, not {}", plan.inputs.size(), inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (std::ranges::count(plan.donated_inputs, plan.inputs[i].name) == 0) continue;
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (other == i || !overlap(inputs[i], inputs[other])) continue;
      fail<InputError>("input '{}' is donated, and shares memory with '{}'", plan.inputs[i].name,
                       plan.inputs[other].name);
    }
  }
  context.params = params.current();
  const std::vector<Tensor> given(inputs.begin(), inputs.end());
  return plan.hoists_params ? given : ir::joined(given, *context.params);
}

}  // namespace ferrule::artifact
