// What the Vulkan code generator hands to the Vulkan driver.
#pragma once

#include "runtime/program.hpp"

namespace ferrule::vulkan {

// What every shader may count on. A device with less is refused.
constexpr int max_threads = 256;
constexpr int least_shared_bytes = 32 << 10;
constexpr int min_subgroup_size = 4;
constexpr int max_subgroup_size = 64;

/// Of the product that a subgroup does in one instruction: f16 operands, and sums in f32.
struct MatrixShape {
  int rows;
  int columns;
  int depth;

  bool operator==(const MatrixShape&) const = default;
  /// Whether it divides the tiles of the schedules.
  bool is_usable() const;
};

/// What shaders are specialised for.
struct Target {
  int subgroup_size = 0;
  std::optional<MatrixShape> matrices;
  bool multiplies_bf16 = false;  ///< In matrices of the same shape.

  bool has_matrices_of(DType element) const {
    return matrices && (element == DType::f16 || (element == DType::bf16 && multiplies_bf16));
  }
  /// Every GPU with matrix units has more than the least. Lavapipe, with its small subgroups, does not.
  int shared_bytes() const { return matrices && subgroup_size > 8 ? 48 << 10 : least_shared_bytes; }
  /// Such as "subgroup32", "subgroup32-matrix16x16x16" or "subgroup32-matrix16x16x16-bf16".
  std::string name() const;
  static std::optional<Target> named(const std::string& name);
};

/// Optional features that a shader uses.
struct Needs {
  bool f64 = false;
  bool i64_atomics = false;
};

// A shader's one push constant is the address of its arguments: two zeros, for guarded loads to read; the buffers and
// the scalars; and then these. Workgroups are numbered along two sides of the grid, which may so have more than
// `workgroups_argument` says. Its third side counts the parts of a split sum.
constexpr std::size_t zero_arguments = 2;
enum LastArgument : std::uint8_t {
  error_argument,
  first_site_argument,
  workgroups_argument,
  partials_argument,
  /// Of a word for each workgroup, which is 0 between dispatches.
  counters_argument,
  /// Older lavapipes silently end all of a thread's loops once they have had 65,535 iterations. So a shader ends with a
  /// loop of this many, which is 0 on a real GPU, and reports it if that is cut short.
  probe_argument,
  last_arguments,
};

/// What one workgroup costs, in cycles, to choose among schedules.
struct Estimate {
  Expr steps = 1;
  Int step_work = 0;     ///< For so long a step keeps its core busy.
  Int step_latency = 0;  ///< So long it takes on a core that has nothing else to do.
  Int other_work = 0;
  Int other_latency = 0;
  Int resident = 4;  ///< So many workgroups share a core, and wait at the same time.
};

/// One way to run a kernel.
struct Schedule {
  std::string name;
  std::string spirv;
  Needs needs;
  Expr workgroups;
  /// Among so many workgroups the sum of one can be split, as in split-K. Each then stores `partial_bytes`.
  Expr most_parts = 1;
  Int partial_bytes = 0;
  Estimate estimate;
};

/// A dispatch that is split has at most so many workgroups, counting each part.
constexpr Int max_split_workgroups = 1024;

/// A schedule, and the number of parts that it is split into.
struct Choice {
  const Schedule* schedule;
  Int workgroups;
  Int parts = 1;

  std::string name() const;
  Int scratch_bytes() const { return parts == 1 ? 0 : workgroups * parts * schedule->partial_bytes; }
};

struct KernelCode final : runtime::Code {
  std::vector<Schedule> schedules;
  int subgroup_size = 0;
  /// Whether its coordinates are 32 bits wide.
  bool has_narrow_axes = false;

  /// The most promising first.
  std::vector<Choice> ranked(std::span<const Int> scalars, int cores) const;
  Device::Kind device() const override { return Device::Kind::vulkan; }
  void fields(runtime::Archive& archive) override;
};

inline const KernelCode& code_of(const runtime::Kernel& kernel) { return static_cast<const KernelCode&>(*kernel.code); }

}  // namespace ferrule::vulkan
