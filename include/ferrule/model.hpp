#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/graph.hpp"
#include "ferrule/options.hpp"
#include "ferrule/tensor.hpp"

namespace ferrule {

/// A file (ONNX or graph text), the bytes of one, or a built graph. Bytes are needed only during the call.
using Source = std::variant<std::filesystem::path, std::span<const std::byte>, Graph>;

using Feeds = std::map<std::string, Tensor>;

struct TensorInfo {
  std::string name;
  DType dtype = DType::f32;
  std::vector<Dim> shape;
};

/// What a model takes and gives.
struct Manifest {
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<TensorInfo> states;
};

/// One kernel launch of a run.
struct KernelInfo {
  std::string kind;                ///< "loop", "row", "contract", "attention"...
  std::vector<std::string> nodes;  ///< The source nodes that it computes.
};

/// What the compiler did.
struct Report {
  std::string target;
  std::vector<KernelInfo> kernels;  ///< In launch order.
  std::size_t distinct_kernels = 0;
  std::size_t weight_bytes = 0;
  std::vector<std::string> copied_states;  ///< States that could not be updated in place.
  double compile_seconds = 0;
  /// Inputs and symbols whose values decide the model's structure. If there are any, each new set of values is compiled
  /// when a run first brings it, and the other fields are empty.
  std::vector<std::string> specialized_on;
};

struct KernelProfile {
  KernelInfo kernel;
  double seconds = 0;
  double flops = 0;  ///< Floating-point operations in matrix products.
  double bytes = 0;  ///< What it reads and writes, each element counted once.
  /// The device's best rates, as measured: for products of this kernel's types, and for its main memory.
  double peak_flops_per_second = 0;
  double peak_bytes_per_second = 0;

  /// The time at those rates over the time taken. It passes 1 where the data stays in a cache.
  double share_of_limit() const {
    return seconds > 0 && peak_bytes_per_second > 0
               ? std::max(flops / peak_flops_per_second, bytes / peak_bytes_per_second) / seconds
               : 0;
  }
};

struct RunOptions {
  /// The `CUstream` that CUDA inputs are ready on and CUDA outputs become ready on. Null is the default stream.
  void* stream = nullptr;
};

namespace detail {
class CompiledModel;
class SessionState;
}  // namespace detail

/// A model with its own copy of the declared state, which starts as zeros. Runs that share state take turns.
class FERRULE_API Session {
 public:
  /// Takes inputs and gives outputs in the manifest's order. Outputs are on the GPU if any input is.
  std::vector<Tensor> run(std::span<const Tensor> inputs, const RunOptions& options = {}) const;
  std::vector<Tensor> run(const Feeds& feeds, const RunOptions& options = {}) const;
  /// Zeroes the state.
  void reset() const;
  const Manifest& manifest() const;

 protected:
  explicit Session(std::shared_ptr<const detail::CompiledModel> model);

  std::shared_ptr<const detail::CompiledModel> model_;
  std::shared_ptr<detail::SessionState> state_;

  friend class Model;
};

/// Compiled code for every input size, with a default session. Several threads may run it at once.
class FERRULE_API Model : public Session {
 public:
  Session session() const { return Session(model_); }
  const Report& report() const;
  /// Times each kernel over a few runs on fresh state, and gives the medians in launch order.
  std::vector<KernelProfile> profile(const Feeds& feeds) const;

 private:
  using Session::Session;
  friend FERRULE_API Model compile(const Source& source, const CompileOptions& options);
};

FERRULE_API Model compile(const Source& source, const CompileOptions& options = CompileOptions::from_env());

enum class Level : std::uint8_t {
  hir,   ///< Named ops, as imported.
  mir,   ///< Primitives, after the passes.
  lir,   ///< Kernels, steps and buffers.
  code,  ///< LLVM IR or CUDA source. It is also compiled, so a CUDA `target` is checked without a GPU.
};

/// The program as text at one level. Runs nothing and needs no GPU. `hir` and `mir` can be compiled again.
FERRULE_API std::string inspect(const Source& source, Level level,
                                const CompileOptions& options = CompileOptions::from_env());

/// The inputs, outputs and states of a model, without compiling it.
FERRULE_API Manifest manifest_of(const Source& source, const CompileOptions& options = CompileOptions::from_env());

/// Runs the slow reference interpreter on the graph as imported. States are fed and returned like inputs and outputs,
/// after them.
FERRULE_API std::vector<Tensor> interpret(const Source& source, const Feeds& feeds);

/// Kernels found in or added to the cache by this process, and the entries now in `options.cache_dir()`.
struct CacheStats {
  std::size_t hits = 0;
  std::size_t misses = 0;
  std::size_t entries = 0;
};
FERRULE_API CacheStats cache_stats(const CompileOptions& options = CompileOptions::from_env());
FERRULE_API void clear_cache(const CompileOptions& options = CompileOptions::from_env());

}  // namespace ferrule
