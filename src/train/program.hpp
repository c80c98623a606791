// A compiled program that reads and updates tensors of the store.
#pragma once

#include "builder/access.hpp"
#include "model/compiled_graph.hpp"
#include "ops/ops.hpp"
#include "train/store.hpp"

namespace ferrule::train {

using ferrule::detail::Access;

/// A program while it is built. The inputs that each run is given come first.
class Draft {
 public:
  explicit Draft(const std::string& name) : graph_(name), b(Access::state(graph_)->builder) {}

  ir::Value given(const std::string& name, const ir::Type& type);
  ir::Value read(const std::string& name, const Tensor& tensor);
  /// A state. Give it its next value with `set_next`.
  ir::Value updated(const std::string& name, const Tensor& tensor);
  /// For a user's function to build on.
  Value handle(ir::Value value) const { return Access::value(Access::state(graph_), value); }

 private:
  Graph graph_;
  std::size_t given_ = 0;
  std::vector<Tensor> read_;
  std::vector<Tensor> updated_;
  friend class Program;

 public:
  ir::Builder& b;
};

class Program {
 public:
  Program(const Draft& draft, const CompileOptions& options, const Store& store);

  /// The outputs stay on the device. If it fails when it has begun to update tensors, it calls `undo` before it throws.
  std::vector<Tensor> run(const std::vector<Tensor>& given, void* stream = nullptr,
                          const std::function<void()>& undo = nullptr) const;
  /// Updates nothing.
  std::vector<KernelProfile> profile(const std::vector<Tensor>& given) const;
  const Report& report() const { return compiled_.report; }

 private:
  ferrule::detail::CompiledGraph compiled_;
  const Store& store_;
  std::vector<Tensor> read_;
  std::vector<Tensor> updated_;
};

/// For the programs that hold master weights and long sums, which no precision option may narrow.
CompileOptions in_full_precision(const CompileOptions& options);

}  // namespace ferrule::train
