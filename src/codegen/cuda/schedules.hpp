// How each kind of kernel is spread over a GPU.
#pragma once

#include "codegen/cuda/printer.hpp"
#include "runtime/plan.hpp"

namespace ferrule::cuda {

struct Target {
  int capability = 0;  ///< 90 for sm_90.
  bool allows_tf32 = false;

  bool has_warpgroups() const { return capability == 90; }
  int usual_cores() const { return capability >= 90 ? 132 : 108; }
  /// The most that a block can have.
  int shared_bytes() const { return (capability == 80 ? 163 : capability == 90 || capability == 100 ? 227 : 99) << 10; }
};

using runtime::Tiling;
using Schedule = runtime::GpuSchedule;

Schedule schedule_loops(const lir::Kernel& kernel);
bool adds_rows(const lir::Kernel& kernel);
Schedule schedule_added_rows(const lir::Kernel& kernel);
Schedule schedule_attention(const lir::Kernel& kernel);
enum class Breadth : std::uint8_t { one, few, all };
/// Several, since the best tile depends on sizes that are known only at bind.
std::vector<Schedule> schedule_contract(const lir::Kernel& kernel, const Target& target, Breadth breadth);

bool suits_matvec(Expr rows, Expr depth, const Target& target);
bool suits_matvec(const lir::Kernel& kernel, const Target& target);
Schedule schedule_matvec(const lir::Kernel& kernel, const Target& target);

BlockLayout block_layout_for(const BlockFormat& format);
/// Prints `struct Format`, for blocks.cuh.
void print_format(Code& code, const BlockLayout& layout);

/// A kernel that multiplies one tile in shared memory `steps` times. Its one argument is never written.
Schedule schedule_multiply_alone(DType element, const Target& target, int steps);

/// Prints `compute` and `store` for the epilogue of a product or of attention.
void print_epilogue(Code& code, const lir::Kernel& kernel, int lanes);

}  // namespace ferrule::cuda
