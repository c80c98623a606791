// What the Vulkan code generator hands to the Vulkan driver.
#pragma once

#include "runtime/program.hpp"

namespace ferrule::vulkan {

// What every shader may count on. A device with less is refused.
constexpr int max_threads = 256;
constexpr int max_shared_bytes = 32 << 10;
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

  /// Such as "subgroup32" or "subgroup32-matrix16x16x16".
  std::string name() const;
  static std::optional<Target> named(const std::string& name);
};

/// Optional features that a shader uses.
struct Needs {
  bool f64 = false;
  bool i64_atomics = false;
};

// A shader's one push constant is the address of its arguments: two zeros, for guarded loads to read; the buffers and
// the scalars; and then these. The grid has two dimensions, so it may have more workgroups than the last says.
constexpr std::size_t zero_arguments = 2;
enum LastArgument : std::uint8_t {
  error_argument,
  first_site_argument,
  workgroups_argument,
  /// Older lavapipes silently end all of a thread's loops once they have had 65,535 iterations. So a shader ends with a
  /// loop of this many, which is 0 on a real GPU, and reports it if that is cut short.
  probe_argument,
  last_arguments,
};

/// One way to run a kernel.
struct Schedule {
  std::string name;
  std::string spirv;
  Needs needs;
  Expr workgroups;
  // Estimates for one workgroup, to choose among schedules: how long it keeps a core busy, and how long it waits for
  // memory.
  Expr busy_cycles;
  Expr waiting_cycles;
};

struct KernelCode final : runtime::Code {
  std::vector<Schedule> schedules;
  int subgroup_size = 0;
  /// Whether its coordinates are 32 bits wide.
  bool has_narrow_axes = false;

  /// The numbers of the schedules, with the most promising first.
  std::vector<int> ranked(std::span<const Int> scalars, int cores) const;
  Device::Kind device() const override { return Device::Kind::vulkan; }
  void fields(runtime::Archive& archive) override;
};

inline const KernelCode& code_of(const runtime::Kernel& kernel) { return static_cast<const KernelCode&>(*kernel.code); }

}  // namespace ferrule::vulkan
