// The tilings that are compiled for a product: those that some sizes would choose.
#include <algorithm>
#include <bit>

#include "codegen/cuda/products.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;
using enum Tiling::Style;

// Narrow tiles pay only while there are too few wide ones to fill the GPU.
constexpr Int few_rows_limit = 1024;
// The largest tiles have an SM to themselves, so nothing hides their start and end. Only a long depth pays for them.
constexpr Int long_depth = 2048;
constexpr int light_epilogue = 6;

/// How many rows share a right operand.
sym::Interval rows_together(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  if (!product.has_experts) return kernel.extents[row_axis].range();
  return {1, product.runs ? kernel.extents[row_axis].range().high : 1};
}

class Tilings {
 public:
  Tilings(const Kernel& kernel, const Target& target, Breadth breadth)
      : kernel_(kernel),
        product_(kernel.as<Product>()),
        target_(target),
        breadth_(breadth),
        rows_(rows_together(kernel)),
        columns_(kernel.extents[column_axis].range().high),
        is_deep_(breadth == Breadth::all || depth_of(kernel).range().high >= long_depth),
        is_f8_(product_.element == DType::f8e4m3) {}

  /// The first fits every GPU.
  std::vector<Tiling> all() {
    const bool is_tensor = uses_tensor_cores(product_.element, target_);
    // A long ring hides the latency of few rows.
    add({64, 64, is_tensor ? 6 : 3});
    if (breadth_ == Breadth::one) return tilings_;
    if (product_.element == DType::f64) {
      if (rows_.high > 64) add({128, 64, 4});
    } else if (!is_tensor) {
      if (rows_.high > 64) add({128, columns_ > 64 ? 128 : 64, 3});
      if (columns_ <= 32 && !product_.rhs_depth_is_outer) add({64, columns_ <= 16 ? 16 : 32, 4});
    } else if (product_.blocks && is_half(product_.element)) {
      add_for_quantized_weights();
    } else {
      add_blocks_per_tile();
      add_for_few_columns();
      if (can_persist() && !product_.blocks) add_persistent();
    }
    return tilings_;
  }

 private:
  void add(const Tiling& tiling) {
    if (!product_.rhs_scales || ir::scaled_square % tiling.columns == 0) tilings_.push_back(tiling);
  }
  bool can_persist() const { return target_.has_warpgroups() && rows_.high > 64 && !product_.has_experts; }

  void add_blocks_per_tile() {
    // Of the tilings for fixed sizes only one is compiled, so more cost nothing.
    const bool is_wide_search = breadth_ == Breadth::all || has_fixed_sizes(kernel_);
    if (rows_.high > 64) add({128, columns_ > 64 ? 128 : 64, is_f8_ ? 6 : 3});
    if (rows_.low <= few_rows_limit && !product_.rhs_depth_is_outer) add({64, 32, 8});
    if (rows_.high > 64 && columns_ >= 256 && is_deep_ && !is_f8_ && (!can_persist() || is_wide_search))
      add({128, 256, 4});
    if (!is_wide_search) return;
    add({64, 64, 3});
    if (columns_ > 64) add({64, 128, 4});
    if (rows_.high > 64) add({128, 64, 4});
  }

  void add_for_few_columns() {
    // Leaves room for a second block, and for the cache.
    constexpr Int most_weights = 40 << 10;
    const Int depth = depth_of(kernel_).constant().value_or(0);
    if (!is_half(product_.element) || product_.rhs_depth_is_outer || columns_ > 64 || rows_.high <= few_rows_limit)
      return;
    const auto columns = static_cast<int>(std::bit_ceil<std::uint64_t>(std::max<Int>(columns_, 8)));
    if (product_.has_experts || depth == 0 || depth > most_weights / columns) return;
    for (const int rows : {256, 1024}) add({rows, columns, 1, few_columns});
  }

  void add_persistent() {
    const StridedOperands operands = strided_operands(kernel_);
    // Threads that gather need registers, and so do the second sums of 8-bit floats.
    const bool has_registers = operands.has_both();
    const bool is_tall = rows_.high > few_rows_limit;
    const auto add_multicast = [&](Tiling tiling) {
      const bool can_share = operands.rhs && rows_.high > tiling.rows;
      if (!can_share || (tiling.style == cooperative && (breadth_ == Breadth::all || rows_.low == rows_.high)))
        add(tiling);
      tiling.multicast = 2;
      if (can_share) add(tiling);
    };
    if (!is_f8_ || columns_ <= 64) add({128, 64, 8, is_f8_ ? cooperative : ping_pong});
    if (columns_ <= 64) return;
    // Pairs of blocks would waste more of a few tiles.
    add({128, 128, 7, cooperative});
    if (is_f8_ && is_tall) add({128, 128, 7, cooperative, 2});
    const bool holds_128_sums = !is_f8_ && !has_long_epilogue(kernel_);
    if (holds_128_sums && is_tall) add_multicast({128, 128, 7, ping_pong});
    // As in diffusion models. Other tiles would waste a sixth of their columns.
    if (columns_ % 160 == 0 && columns_ % 128 != 0 && columns_ % 192 != 0 && !is_f8_ && !product_.rhs_depth_is_outer)
      add({128, 160, 6, cooperative});
    if (columns_ > 128 && (!is_f8_ || has_registers)) add({128, 192, 5, cooperative});
    if (holds_128_sums && columns_ > 192) add_multicast({128, 256, 4, cooperative});
    // A longer epilogue would spill.
    if (columns_ > 128 && !is_f8_ && has_registers && is_tall && epilogue_cost_of(kernel_) <= light_epilogue &&
        (breadth_ == Breadth::all || rows_.low == rows_.high))
      add({128, 192, 5, ping_pong, 2});
  }

  void add_for_quantized_weights() {
    const auto add_few = [&](int rows) {
      add({rows, 64, rows > 16 ? 2 : 4, few_rows});
      add({rows, 128, rows > 16 ? 2 : 3, few_rows});
      if (breadth_ == Breadth::all) add({rows, 64, 3, few_rows});
    };
    if (rows_.low == rows_.high && rows_.high <= 64)
      return add_few(static_cast<int>(std::bit_ceil<std::uint64_t>(std::max<Int>(rows_.high, 8))));
    if (rows_.low <= 8) add_few(8);
    if (rows_.low <= 16) add_few(16);
    if (rows_.high > 16 && rows_.low <= few_rows_limit) add_few(64);
    if (can_persist()) {
      add({128, 128, 7, cooperative});
      add({256, 128, 4, cooperative});
    } else if (rows_.high > 64) {
      add({128, 128, 3});
    }
  }

  const Kernel& kernel_;
  const Product& product_;
  const Target& target_;
  const Breadth breadth_;
  const sym::Interval rows_;
  const Int columns_;
  const bool is_deep_;
  const bool is_f8_;
  std::vector<Tiling> tilings_;
};

}  // namespace

std::vector<Schedule> schedule_contract(const Kernel& kernel, const Target& target, Breadth breadth) {
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : Tilings(kernel, target, breadth).all()) {
    Schedule schedule = schedule_tiling(kernel, target, tiling);
    if (schedule.shared_bytes <= target.shared_bytes()) schedules.push_back(std::move(schedule));
  }
  return schedules;
}

}  // namespace ferrule::cuda
