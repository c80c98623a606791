#pragma once

#include <mutex>

#include "graph/sizes.hpp"
#include "runtime/executable.hpp"

namespace ferrule::detail {

/// The values of a model's params. A run keeps the list that it started with, so they can be set at any time.
class Params {
 public:
  Params(const ir::Graph& graph, const CompileOptions& options, runtime::Transfer transfer);

  void set(const std::string& name, const Tensor& value);
  /// Throws `InputError` if one has no value yet.
  std::shared_ptr<const std::vector<Tensor>> current() const;

 private:
  std::vector<ir::Port> ports_;
  runtime::Transfer transfer_;
  Device model_device_;
  Device home_;
  mutable std::mutex mutex_;
  std::vector<Tensor> values_;
  std::set<std::string> unset_;
  mutable std::shared_ptr<const std::vector<Tensor>> snapshot_;
};

}  // namespace ferrule::detail
