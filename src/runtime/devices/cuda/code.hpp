// What the CUDA code generator hands to the CUDA driver.
#pragma once

#include "runtime/devices/cuda/gpu.hpp"

namespace ferrule::cuda {

/// The depth that one stage of a product holds, as `contract.cuh` has it.
constexpr int stage_row_bytes = 128;

struct Tiling {
  int rows = 0;
  int columns = 0;
  int stages = 0;
};

/// One way to run a kernel.
struct Schedule {
  std::string source;  ///< A package does not hold it.
  Expr blocks;
  int threads = 0;
  int shared_bytes = 0;
  // Of a product.
  Tiling tiling;
  int blocks_per_sm = 1;
  bool uses_tensor_cores = false;

  std::string cubin;
  std::string ptx;  ///< In an artifact, for GPUs newer than its target.
};

struct KernelCode final : runtime::Code {
  std::vector<Schedule> schedules;
  int capability = 0;
  /// Of a tiled product: its depth, which the blocks of a cluster may share (split-K).
  Expr depth_bytes;
  /// Of attention with few queries: its keys, which they may share likewise (flash decoding). Otherwise 0.
  Expr split_keys;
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
    return schedule == 0 || schedules[schedule].shared_bytes <= gpu.shared_bytes;
  }
  Device::Kind device() const override { return Device::Kind::cuda; }
  void fields(runtime::Archive& archive) override;
};

/// Of a kernel in a program for a GPU.
inline KernelCode& code_of(const runtime::Kernel& kernel) { return static_cast<KernelCode&>(*kernel.code); }

}  // namespace ferrule::cuda
