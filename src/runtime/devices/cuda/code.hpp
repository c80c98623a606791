// What the CUDA code generator hands to the CUDA driver.
#pragma once

#include "runtime/devices/cuda/gpu.hpp"
#include "runtime/devices/cuda/tensor_map.hpp"

namespace ferrule::cuda {

/// The depth that one stage of a product holds, as `contract.cuh` has it.
constexpr int stage_row_bytes = 128;

/// The depth that one stage holds in `few_rows.cuh`.
constexpr int packed_stage_terms = 256;

/// In attention, rows are queries and columns are keys.
struct Tiling {
  enum class Style : std::uint8_t {
    block_per_tile,
    few_rows,     ///< The same, with quantized weights that stay packed in shared memory.
    few_columns,  ///< The same, with the right operand whole in shared memory, and the left never there.
    cooperative,  ///< Persistent blocks, whose consumers share each tile.
    ping_pong,    ///< Persistent blocks, whose consumers take turns.
  };
  int rows = 0;
  int columns = 0;
  int stages = 0;
  Style style = Style::block_per_tile;
  int multicast = 1;  ///< The blocks of a cluster that share their right operand.

  /// It then needs Hopper's own instructions.
  bool is_persistent() const { return style >= Style::cooperative; }
};

/// One way to run a kernel.
struct Schedule {
  std::string source;  ///< A package does not hold it.
  Expr blocks;         ///< If they are persistent, there are fewer, which do the work of so many.
  int threads = 0;
  int shared_bytes = 0;
  // Of a product, or of attention.
  Tiling tiling;
  int blocks_per_sm = 1;
  bool uses_tensor_cores = false;
  /// Whether a persistent block's threads copy an operand, which TMA cannot.
  bool gathers = false;
  /// Whether three or six blocks may share a tile's depth, beside the powers of two.
  bool splits_in_thirds = false;
  std::vector<TensorMap> tensor_maps;

  std::string cubin;  ///< None if the sizes are fixed and choose another schedule, except in an artifact.
  std::string ptx;    ///< In an artifact, for GPUs newer than its target.
};

struct KernelCode final : runtime::Code {
  std::vector<Schedule> schedules;
  int capability = 0;
  /// Of a tiled product: its depth, which the blocks of a cluster may share (split-K).
  Expr depth_bytes;
  /// Of attention with few queries: its keys, which they may share likewise (flash decoding). Otherwise 0.
  Expr split_keys;
  /// Of other attention: its keys, and whether it skips some. Its `depth_bytes` are those of all its widths.
  Expr keys;
  bool has_masks = false;
  /// Of a product: whether it decodes its weights, and what its epilogue costs.
  bool has_blocks = false;
  int epilogue_cost = 0;
  /// Whether its coordinates are 32 bits wide.
  bool has_narrow_axes = false;
  /// Whether its blocks wait for each other, and so must all run at once. It gets at most one for each SM.
  bool is_cooperative = false;

  // A package holds neither of these.
  bool approximates = false;  ///< See `codegen/cuda/nvrtc.hpp`.
  /// For the kernel that interprets regions: adds its arguments to the buffers' addresses, in place of the usual ones.
  std::function<void(Ints& arguments, std::span<const Int> scalars)> describe_region;

  /// It then has clusters and programmatic dependent launch.
  bool is_hopper_or_later() const { return capability >= 90; }
  /// The first is made to fit every GPU of its target.
  bool fits(int schedule, const Gpu& gpu) const {
    if (schedules[schedule].tiling.is_persistent()) return gpu.capability == capability;
    return schedule == 0 || schedules[schedule].shared_bytes <= gpu.shared_bytes;
  }
  Device::Kind device() const override { return Device::Kind::cuda; }
  void fields(runtime::Archive& archive) override;
};

/// Of a kernel in a program for a GPU.
inline KernelCode& code_of(const runtime::Kernel& kernel) { return static_cast<KernelCode&>(*kernel.code); }

}  // namespace ferrule::cuda
