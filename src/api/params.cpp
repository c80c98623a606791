#include "api/params.hpp"

#include <algorithm>

#include "base/spelling.hpp"
#include "ops/params.hpp"

namespace ferrule::detail {

Params::Params(const ir::Graph& graph, const CompileOptions& options, runtime::Transfer transfer)
    : ports_(ir::ports_of(params_of(graph))),
      transfer_(std::move(transfer)),
      model_device_(options.device()),
      home_(options.cache_param_invariant() ? Device() : options.device()),
      values_(ports_.size()) {
  for (const ir::Value param : params_of(graph)) {
    unset_.insert(name_of(param));
    if (const Tensor* initial = initial_value(param)) set(name_of(param), *initial);
  }
}

void Params::set(const std::string& name, const Tensor& value) {
  const auto port = std::ranges::find(ports_, name, &ir::Port::name);
  if (port == ports_.end()) {
    Names known;
    for (const ir::Port& other : ports_) known.push_back(other.name);
    fail<InputError>("the model has no param '{}'. {}. An ONNX initializer becomes one through the option 'params'",
                     name, suggestion(name, known, "params"));
  }
  if (value.dtype() != port->type.dtype || value.shape() != ir::fixed_sizes(port->type.shape)) {
    fail<InputError>("the param '{}' is {}, not {}{}", name, to_string(port->type), name_of(value.dtype()),
                     value.shape());
  }
  if (value.device() != Device() && value.device() != model_device_) {
    fail<InputError>("the value for '{}' is on cuda:{}, and the model was compiled for another device", name,
                     value.device().index);
  }
  // Going through the host is what makes it a copy wherever the value is.
  Tensor copy = transfer_(transfer_(value, {}, nullptr), home_, nullptr);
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

}  // namespace ferrule::detail
