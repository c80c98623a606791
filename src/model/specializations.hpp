// The programs of a model whose structure depends on its inputs. Each is compiled when a run first needs it.
#pragma once

#include <list>
#include <mutex>

#include "loader/source.hpp"
#include "model/compiled_graph.hpp"

namespace ferrule::detail {

class Specializations {
 public:
  Specializations(LoadedSource loaded, const CompileOptions& options, onnx::Undecided decided);

  /// While one is compiled, only the runs that need it wait.
  std::shared_ptr<const CompiledGraph> for_inputs(std::span<const Tensor> inputs, void* stream);

  const LoadedSource source;

 private:
  struct Entry {
    // These two are written under both locks.
    std::string key;
    std::shared_ptr<const CompiledGraph> variant;
    std::mutex compiling;
  };

  std::string key_of(const onnx::Undecided& decided, std::span<const Tensor> inputs, void* stream) const;
  std::shared_ptr<Entry> entry_for(const std::string& key);
  void compile(const std::shared_ptr<Entry>& entry, onnx::Undecided decided, std::span<const Tensor> inputs,
               void* stream);

  const CompileOptions options_;
  std::mutex mutex_;
  /// The inputs and symbols that matter. A branch that has not been taken yet may add more.
  std::shared_ptr<const onnx::Undecided> decided_;
  std::list<std::shared_ptr<Entry>> entries_;  ///< The most recently used first.
};

}  // namespace ferrule::detail
