// What a model becomes under a set of options. Nothing here runs a model, and with a `target` nothing needs a GPU.
#pragma once

#include "ferrule/model.hpp"

namespace ferrule {

struct BlockInfo {
  std::string label;
  std::string kind;  ///< "swiglu", "attention", "llama_block"...
  std::string node;
};

/// The graph of named ops.
struct HirReflection {
  std::string name;
  std::size_t node_count = 0;
  std::string fusion_policy;  ///< Whether blocks lower "fused" or to "primitives".
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> params;
  std::vector<TensorInfo> outputs;
  std::vector<TensorInfo> states;
  std::vector<BlockInfo> blocks;
};

/// The graph of primitives, after the passes.
struct MirReflection {
  std::string name;
  std::size_t node_count = 0;
  std::map<std::string, std::size_t> op_counts;
  std::vector<DispatchInfo> dispatch;
};

struct Binding {
  std::string name;
  DType dtype = DType::f32;
  std::vector<std::int64_t> shape;
  std::int64_t bytes = 0;
  /// In the arena. Inputs, params, outputs and states are buffers of their own, and have none.
  std::optional<std::int64_t> offset;
  bool is_view = false;  ///< Whether it shares the memory of a donated input.
};

/// A kernel launch, and why it is one.
struct LaunchInfo {
  KernelInfo kernel;
  std::string stored_because;
  std::vector<std::uint32_t> region;  ///< The 150 words of an elementwise region. Empty for other kernels.
};

/// Where everything lies, for one set of sizes.
struct LirReflection {
  DimBinding assumed_sizes;  ///< The symbols that `dim_binding` leaves open. They count as 1.
  std::int64_t arena_bytes = 0;
  std::int64_t arena_alignment = 0;
  std::vector<Binding> inputs;
  std::vector<Binding> params;
  std::vector<Binding> outputs;
  std::vector<Binding> states;
  std::vector<Binding> temporaries;
  std::map<std::string, Names> params_by_block;  ///< Those that no block reads are under "".
  std::vector<LaunchInfo> launches;
  FusionReport fusion;
};

/// `reflect_lir` with a `dim_binding` gives the layout for that binding. None of these generates code.
FERRULE_API HirReflection reflect_hir(const Source& source, const CompileOptions& options = CompileOptions::from_env());
FERRULE_API MirReflection reflect_mir(const Source& source, const CompileOptions& options = CompileOptions::from_env());
FERRULE_API LirReflection reflect_lir(const Source& source, const CompileOptions& options = CompileOptions::from_env());

struct ManifestDifference {
  std::int64_t template_arena_bytes = 0;
  std::int64_t specialized_arena_bytes = 0;
  Names params_only_in_template;
  Names params_only_in_specialized;
};
FERRULE_API ManifestDifference manifest_difference(const LirReflection& general, const LirReflection& specialized);

struct BlockChoice {
  std::string node;
  std::string label;
  std::string choice;
};
/// The blocks that would take the `block_specialization` in `options`.
FERRULE_API std::vector<BlockChoice> probe_specialization(const Source& source, const CompileOptions& options);

/// A named variant of a model, such as "prefill" or "decode".
struct Component {
  std::string name;
  LirReflection layout;
  /// A hash of the graph, its frozen weights, the options that shape code, the target and Ferrule's version.
  std::string cache_key;
};
FERRULE_API Component reflect_component(const Source& source, const std::string& name, const CompileOptions& options);

FERRULE_API std::string to_json(const HirReflection& reflection);
FERRULE_API std::string to_json(const MirReflection& reflection);
FERRULE_API std::string to_json(const LirReflection& reflection);
FERRULE_API std::string to_json(const ManifestDifference& difference);
FERRULE_API std::string to_json(const std::vector<BlockChoice>& choices);
FERRULE_API std::string to_json(const Component& component);

/// The graph as text after just these passes, in this order.
FERRULE_API std::string run_passes(const Source& source, const Names& passes,
                                   const CompileOptions& options = CompileOptions::from_env());

/// One self-contained web page about the model's compilation, with `Model::profile`'s result if one is given.
FERRULE_API std::string inspect_html(const Source& source, const CompileOptions& options = CompileOptions::from_env(),
                                     std::span<const KernelProfile> profile = {});

}  // namespace ferrule
