// What the compiler did.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ferrule/export.hpp"

namespace ferrule {

/// One kernel launch of a run.
struct KernelInfo {
  std::string kind;                ///< "loop", "row", "contract", "attention"...
  std::vector<std::string> nodes;  ///< The source nodes that it computes.
};

/// How the nodes of one op kind run.
struct DispatchInfo {
  std::string kind;
  std::string status;  ///< "native", "decomposed" or "missing".
  std::size_t count = 0;
  std::string first_node;
};

struct MissedFusion {
  std::string node;
  std::string reason;
  std::string hint;
};

/// "Before" is with a kernel for each primitive. In the bytes, a symbol that `dim_binding` leaves open counts as 1.
struct FusionReport {
  std::size_t nodes_before = 0;
  std::size_t nodes_after = 0;
  std::size_t kernels_before = 0;
  std::size_t kernels_after = 0;
  std::int64_t bytes_before = 0;
  std::int64_t bytes_after = 0;
  std::vector<MissedFusion> missed;
};

/// A node that goes wrong whatever the inputs are.
struct Finding {
  std::string node;
  std::string kind;  ///< "nan", "infinity" or "overflow".
  std::string message;
};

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
  std::vector<std::string> donated_inputs;  ///< Those that an output is written over.
  std::vector<DispatchInfo> dispatch;
  std::optional<FusionReport> fusion;  ///< With `fusion_report`.
  std::vector<Finding> findings;       ///< With `lint_numerics`.
};

struct KernelProfile {
  KernelInfo kernel;
  double seconds = 0;
  double flops = 0;  ///< Floating-point operations in matrix products.
  double bytes = 0;  ///< What it reads and writes, each element counted once.
  /// The device's best rates, as measured: for products of this kernel's types, and for its main memory.
  double peak_flops_per_second = 0;
  double peak_bytes_per_second = 0;
  /// The sizes of the axes along which it makes results, and of those that it sums or searches along for each.
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> depth;
  /// Launches with the same number run the same code. It is -1 for a step of the host.
  int code = -1;

  /// Whether it outran main memory, so that its data must have been in a cache.
  bool is_cached() const { return peak_bytes_per_second > 0 && bytes > peak_bytes_per_second * seconds; }
  /// The time at those rates over the time taken, from 0 to 1. Main memory does not limit a kernel that `is_cached`: a
  /// product is then measured by its arithmetic alone, and any other kernel counts as 1.
  FERRULE_API double share_of_limit() const;
};

/// Launches that run the same code on the same sizes.
struct KernelGroup {
  KernelProfile total;  ///< Their times, flops and bytes added up, with the nodes of the first.
  std::size_t launches = 0;
};

/// The groups of a profile, slowest first.
FERRULE_API std::vector<KernelGroup> group_kernels(const std::vector<KernelProfile>& profile);

FERRULE_API std::string to_json(const Report& report);

}  // namespace ferrule
