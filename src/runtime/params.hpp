#pragma once

#include <mutex>
#include <set>

#include "runtime/plan.hpp"

namespace ferrule::runtime {

/// The values of a model's params. A run keeps the list that it started with, so they can be set at any time.
class Params {
 public:
  Params(const Plan& plan, Device device);

  void set(const std::string& name, const Tensor& value);
  /// On the host. Nothing if it has no value yet.
  std::optional<Tensor> value_of(std::size_t position) const;
  /// Throws `InputError` if one has no value yet.
  std::shared_ptr<const std::vector<Tensor>> current() const;

 private:
  std::vector<Port> ports_;
  Device model_device_;
  Device home_;
  mutable std::mutex mutex_;
  std::vector<Tensor> values_;
  std::set<std::string> unset_;
  mutable std::shared_ptr<const std::vector<Tensor>> snapshot_;
};

}  // namespace ferrule::runtime
