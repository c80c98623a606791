// How each kind of kernel is spread over a GPU.
#pragma once

#include "codegen/cuda/printer.hpp"
#include "runtime/devices/cuda/code.hpp"

namespace ferrule::cuda {

/// Two mbarriers, as `pipeline.cuh` has them.
constexpr int stage_barrier_bytes = 16;

struct Target {
  int capability = 0;  ///< 90 for sm_90.
  bool allows_tf32 = false;

  bool has_warpgroups() const { return capability == 90; }
  int usual_sms() const { return capability >= 90 ? 132 : 108; }
  /// The most that a block can have.
  int shared_bytes() const {
    if (capability == 90 || capability == 100) return 227 << 10;
    return (capability == 80 ? 163 : 99) << 10;
  }
};

Schedule schedule_loops(const lir::Kernel& kernel);
Schedule schedule_scan(const lir::Kernel& kernel);
/// Whether attention has so few queries that the blocks of a cluster share its keys.
bool splits_keys(const lir::Kernel& attention);
bool splits_keys(Int queries, Int key_width, Int value_width);
/// Whether a block of queries and one of keys and values fit, with operands stored in this type.
bool attention_fits(const Target& target, DType stored, Int key_width, Int value_width, Int second_width);
enum class Breadth : std::uint8_t { one, few, all };
std::vector<Schedule> schedule_attention(const lir::Kernel& kernel, const Target& target, Breadth breadth);
/// Several, since the best tile depends on sizes that are known only at bind.
std::vector<Schedule> schedule_contract(const lir::Kernel& kernel, const Target& target, Breadth breadth);

bool suits_recurrence(const Target& target, DType weights, Expr rows, Int units, Int gates);
Schedule schedule_recurrence(const lir::Kernel& kernel, const Target& target);
bool suits_matvec(const lir::Kernel& kernel, const Target& target);
Schedule schedule_matvec(const lir::Kernel& kernel, const Target& target);

BlockLayout block_layout_for(const BlockFormat& format);
/// Prints `struct Format`, for blocks.cuh.
void print_format(Code& code, const BlockLayout& layout);

/// A kernel that multiplies one tile in shared memory `steps` times. Its one argument is never written.
Schedule schedule_multiply_alone(DType element, const Target& target, int steps);

/// Prints `compute_rows` for a product of few rows, whose blocks have so many rows and threads.
void print_prologue(Code& code, const lir::Kernel& kernel, Int rows, int threads);
void print_rhs_scale(Code& code, const lir::Kernel& product);
/// Prints `compute` and `store` for the epilogue of a product or of attention.
void print_epilogue(Code& code, const lir::Kernel& kernel, int lanes);

}  // namespace ferrule::cuda
