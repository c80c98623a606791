// What a model is compiled for: its number types, and how much its caches hold within the memory that there is.
#pragma once

#include <array>

#include "ferrule/llm.hpp"
#include "llm/checkpoint.hpp"
#include "passes/traits.hpp"

namespace ferrule::llm {

/// The tokens in a page.
constexpr Int page_size = 64;

/// Each is a set of slots. Slot i of a pool is the same part of every tensor in it.
enum Pool : std::uint8_t {
  full_pool,    ///< Pages of the layers that attend to all tokens.
  window_pool,  ///< Pages of the layers with a sliding window.
  state_pool,   ///< States of the recurrent layers.
};
constexpr std::array all_pools{full_pool, window_pool, state_pool};
constexpr std::array page_pools{full_pool, window_pool};

/// Of each pool. The first always holds zeros, and padding writes to the second.
enum ReservedSlot : std::uint8_t { null_slot, trash_slot, reserved_slots };

inline Int pages_for(Int tokens) { return (tokens + page_size - 1) / page_size; }

struct Capacity {
  Int context = 0;
  Int sequences = 0;
  Int chunk = 0;   ///< The most tokens in a step.
  Int window = 0;  ///< 0 if no layer's is shorter than the context.
  bool speculates = false;
  std::array<Int, all_pools.size()> slots{};  ///< 0 for a pool that is not needed.
};

struct Numerics {
  DType cache_type = DType::f32;  ///< i8 has an f16 scale for each slab.
  bool rounds_activations = false;
  bool multiplies_f8 = false;
  bool rounds_to_f8 = false;  ///< The float weights of layers.
  int search_bits = 2;
  /// Otherwise the second of the two products takes the activation as its epilogue.
  bool merges_gate_and_up = false;
  /// Whether attention can take so many heads as the queries of one, and still read pages where they lie.
  std::function<bool(Int heads, Int width)> folds_heads;
};

/// A state of the graph, which is [slots * rows, row...].
struct CacheTensor {
  std::string name;
  Pool pool;
  Int rows;
  Ints row;
  DType dtype = DType::f32;
};

Numerics numerics_for(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading,
                      const passes::Traits& traits);
/// The layers that run: a prediction head is one more.
std::vector<LayerConfig> layers_of(const Config& config, const Capacity& capacity);
Pool pool_of(const LayerConfig& layer, const Capacity& capacity);
std::vector<CacheTensor> cache_tensors(const Config& config, const Capacity& capacity, DType cache_type);

/// Throws `ModelError` if the model cannot fit in memory, with what would make it fit.
Capacity capacity_for(const Checkpoint& checkpoint, const CompileOptions& options, const LoadOptions& loading,
                      const Numerics& numerics, const passes::Traits& traits);

}  // namespace ferrule::llm
