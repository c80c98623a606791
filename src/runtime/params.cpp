#include "runtime/params.hpp"

#include <algorithm>

#include "base/spelling.hpp"
#include "runtime/tensors.hpp"

namespace ferrule::runtime {

Params::Params(const Plan& plan, Device device)
    : model_device_(device), home_(plan.hoists_params ? Device() : device), values_(plan.params.size()) {
  for (const auto& [port, initial] : plan.params) {
    ports_.push_back(port);
    unset_.insert(port.name);
    if (initial) set(port.name, initial->value);
  }
}

std::optional<Tensor> Params::value_of(std::size_t position) const {
  const std::scoped_lock lock(mutex_);
  return unset_.contains(ports_[position].name) ? std::nullopt : std::optional(on_host(values_[position]));
}

void Params::set(const std::string& name, const Tensor& value) {
  const auto port = std::ranges::find(ports_, name, &Port::name);
  if (port == ports_.end()) {
    std::vector<std::string> known;
    for (const Port& other : ports_) known.push_back(other.name);
    fail<InputError>("the model has no param '{}'. {}. An ONNX initializer becomes one through the option 'params'",
                     name, suggestion(name, known, "params"));
  }
  if (value.dtype() != port->type.dtype || value.shape() != sym::fixed_sizes(port->type.shape)) {
    fail<InputError>("the param '{}' is {}, not {}{}", name, to_string(port->type), name_of(value.dtype()),
                     value.shape());
  }
  if (value.device() != Device() && value.device() != model_device_) {
    fail<InputError>("the value for '{}' is on {}, and the model was compiled for another device", name,
                     numbered_name_of(value.device()));
  }
  // Going through the host is what makes it a copy wherever the value is.
  Tensor copy = transfer(on_host(value), home_);
  if (copy.data() == value.data() && home_ == Device()) copy = copy_of(value);
  const std::scoped_lock lock(mutex_);
  values_[port - ports_.begin()] = copy;
  unset_.erase(name);
  snapshot_.reset();
}

std::shared_ptr<const std::vector<Tensor>> Params::current() const {
  const std::scoped_lock lock(mutex_);
  if (!unset_.empty())
    fail<InputError>("these params have no value yet, so call set_param: {}", fmt::join(unset_, ", "));
  if (!snapshot_) snapshot_ = std::make_shared<const std::vector<Tensor>>(values_);
  return snapshot_;
}

}  // namespace ferrule::runtime
