// How each kind of kernel is spread over a GPU.
#pragma once

#include "cuda/printer.hpp"

namespace ferrule::cuda {

struct Target {
  int capability = 0;  ///< 90 for sm_90.
  bool allows_tf32 = false;

  bool has_clusters() const { return capability >= 90; }
  bool has_warpgroups() const { return capability == 90; }
  /// The most that a block can have.
  int shared_bytes() const { return (capability == 80 ? 163 : capability == 90 || capability == 100 ? 227 : 99) << 10; }
};

struct Tiling {
  int rows = 0;
  int columns = 0;
  int stages = 0;
};

/// One way to run a kernel. The expressions are over its parameters.
struct Schedule {
  std::string source;
  Expr blocks;
  int threads = 0;
  int shared_bytes = 0;
  Tiling tiling;                ///< Of a product.
  bool is_interpreted = false;  ///< See `regions.hpp`.
};

Schedule schedule_loops(const lir::Kernel& kernel);
Schedule schedule_attention(const lir::Kernel& kernel);
enum class Breadth : std::uint8_t { one, few, all };
/// Several, since the best tile depends on sizes that are known only at bind.
std::vector<Schedule> schedule_contract(const lir::Kernel& kernel, const Target& target, Breadth breadth);

/// A schedule, and how many blocks share the depth of each tile.
struct Choice {
  int schedule = 0;
  int split = 1;
};
/// Every legal choice for these sizes, the most promising first.
std::vector<Choice> rank_choices(const lir::Kernel& kernel, std::span<const Schedule> schedules,
                                 std::span<const Int> sizes, const Target& target, int cores);

/// A kernel that multiplies one tile in shared memory `steps` times. Its one argument is never written.
Schedule schedule_multiply_alone(DType element, const Target& target, int steps);

/// Prints `compute` and `store` for the epilogue of a product or of attention.
void print_epilogue(Code& code, const lir::Kernel& kernel, int lanes);

}  // namespace ferrule::cuda
