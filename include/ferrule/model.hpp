#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/graph.hpp"
#include "ferrule/options.hpp"
#include "ferrule/report.hpp"
#include "ferrule/tensor.hpp"

struct FerruleFileSystem;

namespace ferrule {

/// A file (ONNX, MLIR or graph text), the bytes of one, or a built graph. Bytes are needed only during the call.
using Source = std::variant<std::filesystem::path, std::span<const std::byte>, Graph>;

/// Gets the share of a model's weights that has been prepared.
using Progress = std::function<void(double)>;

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
  std::vector<TensorInfo> params;
  /// JSON that says which of these tensors stand for strings, sequences, optionals or maps, as docs/onnx.md describes.
  /// Empty if none do.
  std::string encoding;
};

struct RunOptions {
  /// The `CUstream` that CUDA inputs are ready on and CUDA outputs become ready on. Null is the default stream.
  void* stream = nullptr;
};

/// Later work on the stream `consumer` waits for what is now queued on `producer`. The host does not wait.
FERRULE_API void order_streams(Device device, void* producer, void* consumer);

/// Where an artifact's constants file is. By default that is the artifact's own folder.
struct Storage {
  std::filesystem::path constants_dir;
  /// From <ferrule/artifact.h>. It takes the place of the disk, and its callbacks must outlive a model loaded from it.
  const FerruleFileSystem* file_system = nullptr;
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
  /// The same, with the outputs written to these tensors, which overlap nothing else and have the outputs' shapes.
  /// They are all on the host, or all on the model's CUDA device.
  void run_into(std::span<const Tensor> inputs, std::span<const Tensor> outputs, const RunOptions& options = {}) const;
  /// Zeroes the state.
  void reset() const;
  const Manifest& manifest() const;

 private:
  explicit Session(std::shared_ptr<const detail::CompiledModel> model);

  std::shared_ptr<const detail::CompiledModel> model_;
  std::shared_ptr<detail::SessionState> state_;

  friend class Model;
};

/// Names and contents.
using Files = std::vector<std::pair<std::string, std::string>>;

/// Compiled code for every input size, with a default session. Several threads may run it at once.
class FERRULE_API Model : public Session {
 public:
  Session session() const { return Session(model_); }
  const Report& report() const;
  /// Copies a new value for a param, which every session sees from its next run.
  void set_param(const std::string& name, const Tensor& value) const;
  /// Writes an artifact and its constants file, with the params as they are now. A failure leaves earlier files whole.
  void save(const std::filesystem::path& path, const Storage& storage = {}) const;
  /// JSON with the targets, the options, and the names, types and shapes of inputs and outputs.
  std::string metadata() const;
  /// For a model that cannot be saved, since it was loaded or its structure depends on its inputs: the files that it
  /// was read from, as they were then. The main one is first. Nothing for any other model.
  Files source_files() const;
  /// Times each kernel over a few runs on fresh state, and gives the medians in launch order.
  std::vector<KernelProfile> profile(const Feeds& feeds) const;

 private:
  explicit Model(std::shared_ptr<const detail::CompiledModel> model) : Session(std::move(model)) {}
  friend FERRULE_API Model compile(const Source& source, const CompileOptions& options, const Progress& progress);
  friend FERRULE_API Model load(const std::filesystem::path& path, const CompileOptions& options,
                                const Storage& storage);
};

FERRULE_API Model compile(const Source& source, const CompileOptions& options = CompileOptions::from_env(),
                          const Progress& progress = {});

/// Opens an artifact of either format. The options that count are those of the machine: the threads, which GPU, its
/// tuning and graphs, and for LLVM_IR, `opt_level` and the cache.
FERRULE_API Model load(const std::filesystem::path& path, const CompileOptions& options = CompileOptions::from_env(),
                       const Storage& storage = {});
/// As `Model::metadata`, without loading any code or constants.
FERRULE_API std::string artifact_metadata(const std::filesystem::path& path);

enum class Level : std::uint8_t {
  hir,   ///< Named ops, as imported.
  mir,   ///< Primitives, after the passes.
  lir,   ///< Kernels, steps and buffers.
  code,  ///< LLVM IR, SPIR-V or CUDA source. The last is also compiled, so a CUDA `target` is checked without a GPU.
};

/// The program as text at one level. Runs nothing and needs no GPU. `hir` and `mir` can be compiled again, unless they
/// have a constant too large to print.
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
