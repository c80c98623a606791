#include "runtime/instance.hpp"

#include <algorithm>

#include "base/lists.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::runtime {
namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data()); };
  return start(a) < start(b) + b.bytes() && start(b) < start(a) + a.bytes();
}

Device device_of(const Plan& plan, int index) {
  return plan.target.device == Device::Kind::cpu ? Device() : Device{plan.target.device, index};
}

/// Whether an input has the sizes that a port fixes.
bool fits(const Tensor& input, const Port& port) {
  const auto agrees = [](Int size, const Expr& wanted) { return wanted.constant().value_or(size) == size; };
  if (!std::ranges::equal(input.shape(), port.type.shape, agrees)) return false;
  if (port.sizes.empty()) return true;
  const bool is_readable = input.dtype() == DType::i64 && input.device() == Device();
  return is_readable && std::ranges::equal(input.values<Int>(), port.sizes, agrees);
}

}  // namespace

std::size_t choose_plan(std::span<const Plan> plans, int device_index) {
  std::vector<std::string> reasons;
  for (const Plan& plan : plans) {
    std::string reason = obstacle_to(plan.target.processor);
    if (reason.empty()) reason = driver_for(device_of(plan, device_index)).obstacle_to(plan.target);
    if (reason.empty()) return reasons.size();
    reasons.push_back(fmt::format("{} ({})", plan.target.name, reason));
  }
  fail<DeviceError>("this machine cannot run code for {}. The option 'target' takes a list",
                    fmt::join(reasons, " or for "));
}

Instance::LoadedCase::LoadedCase(const Case& source, Device device, const LoadSettings& settings)
    : executor(source.program, device, settings) {
  if (source.preparation) preparation.emplace(*source.preparation, Device(), LoadSettings{.module = settings.module});
}

Instance::Instance(Plan& loaded, const LoadSettings& settings)
    : plan(loaded), device(device_of(plan, settings.device_index)), params(plan, device) {
  std::vector<Tensor*> constants;
  for (Case& each : loaded.cases) {
    for (Constant& constant : each.program.constants) constants.push_back(&constant.value);
  }
  move_together(constants, device);
  for (const Case& each : plan.cases) cases_.emplace_back(each, device, settings);
}

const Instance::LoadedCase& Instance::case_for(std::span<const Tensor> inputs) const {
  for (std::size_t i = 0; i + 1 < cases_.size(); ++i) {
    if (std::ranges::mismatch(inputs, plan.cases[i].program.inputs, fits).in1 == inputs.end()) return cases_[i];
  }
  return cases_.back();
}

std::vector<Tensor> Instance::run(std::span<const Tensor> inputs, SessionState& state, RunContext context) const {
  if (inputs.size() != plan.inputs.size())
    fail<InputError>("the model takes {} inputs, not {}", plan.inputs.size(), inputs.size());
  if (context.outputs_on != Device() && context.outputs_on != device)
    fail<InputError>("the outputs are on {}, and the model was compiled for another device",
                     numbered_name_of(context.outputs_on));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].device() == Device()) continue;
    if (inputs[i].device() != device) {
      fail<InputError>("input '{}' is on {}, and the model was compiled for another device", plan.inputs[i].name,
                       numbered_name_of(inputs[i].device()));
    }
    context.outputs_on = device;
  }
  if (!plan.donated_inputs.empty()) check_donations(inputs);
  if (plan.check_constants) plan.check_constants();

  const LoadedCase& chosen = case_for(inputs);
  std::vector<Tensor> extended;
  if (!plan.params.empty())
    inputs = extended = joined({inputs.begin(), inputs.end()}, last_inputs(chosen, context.stream));
  std::unique_lock turn(state.mutex, std::defer_lock);
  std::span<const Tensor> states;
  if (!plan.states.empty()) {
    turn.lock();
    // A single block runs to its end even with a bad index, which writes nothing, so its update is whole.
    if (state.is_torn && !chosen.executor.is_straight)
      fail<InputError>("an earlier run failed when it had updated part of the state. Call reset");
    context.has_torn_state = &state.is_torn;
    if (state.tensors.empty()) state.tensors = zeroed_states(context.stream);
    states = state.tensors;
  }
  std::vector<Tensor> outputs = chosen.executor.run(inputs, states, context);
  if (plan.check_constants) plan.check_constants();
  outputs.resize(plan.outputs.size());  // Without `dce`, unused values follow them.
  return outputs;
}

void Instance::check_donations(std::span<const Tensor> inputs) const {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (std::ranges::count(plan.donated_inputs, plan.inputs[i].name) == 0) continue;
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (other == i || !overlap(inputs[i], inputs[other])) continue;
      fail<InputError>("input '{}' is donated, and shares memory with '{}'", plan.inputs[i].name,
                       plan.inputs[other].name);
    }
  }
}

std::vector<Tensor> Instance::last_inputs(const LoadedCase& chosen, Stream stream) const {
  const std::shared_ptr<const std::vector<Tensor>> current = params.current();
  if (!plan.hoists_params) return *current;
  if (!chosen.preparation) return {};
  const std::scoped_lock lock(chosen.mutex);
  if (current != chosen.prepared_for) {
    std::vector<Tensor> results = chosen.preparation->run(*current, {}, {});
    for (Tensor& result : results) result = transfer(result, device, stream);
    chosen.prepared = std::move(results);
    chosen.prepared_for = current;
  }
  return chosen.prepared;
}

std::vector<Tensor> Instance::zeroed_states(Stream stream) const {
  std::vector<Tensor> states;
  const Driver& driver = driver_for(device);
  const Driver::Use use(driver);
  for (const Port& port : plan.states) {
    const Ints shape = *sym::fixed_sizes(port.type.shape);
    const Memory memory = driver.allocate_zeros(Tensor(port.type.dtype, shape, nullptr).bytes(), stream);
    states.emplace_back(port.type.dtype, shape, memory.get(), memory, device);
  }
  return states;
}

}  // namespace ferrule::runtime
