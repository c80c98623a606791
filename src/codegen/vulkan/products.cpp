// Products and convolutions, with a workgroup for each tile. Operands are gathered piece by piece through any view, and
// quantized weights are decoded on their way to shared memory.
#include "codegen/gpu/depth.hpp"
#include "codegen/gpu/lanes.hpp"
#include "codegen/vulkan/schedules.hpp"
#include "codegen/vulkan/slabs.hpp"
#include "codegen/vulkan/tiles.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

constexpr std::array tile_sides{32, 64, 128};

class TiledProduct {
 public:
  TiledProduct(const Kernel& kernel, const Settings& settings, const Tiling& tiling)
      : kernel_(kernel),
        product_(kernel.as<Product>()),
        tiling_(tiling),
        shader_(kernel, settings, tiling.threads),
        scalar_(lir::vectorize(kernel, std::nullopt, 1)),
        columns_(size(kernel.extents[column_axis])),
        depth_(size(gpu::depth_of(kernel))) {}

  Schedule build() {
    const Expr rows = kernel_.extents[row_axis];
    const Expr down =
        product_.has_experts ? product_.expert_tiles(rows, tiling_.rows) : sym::ceil_div(rows, tiling_.rows);
    const Expr across = sym::ceil_div(kernel_.extents[column_axis], tiling_.columns);
    find_tile(down, across);

    const gpu::FlatDepth lhs(kernel_, piece_along_depth(product_.lhs, product_.lhs_depth_is_outer));
    const gpu::FlatDepth rhs(kernel_, piece_along_depth(product_.rhs, product_.rhs_depth_is_outer));
    TileProduct tile(shader_, tiling_, lir::is_long_depth(gpu::depth_of(kernel_)));
    tile.multiply(depth_, operand(lhs, row_axis), product_.blocks ? decoded_weights() : operand(rhs, column_axis));
    finish(tile);

    const Expr steps = sym::ceil_div(gpu::depth_of(kernel_), tiling_.depth);
    const Int epilogue_cycles = Int{tiling_.rows} * tiling_.columns * (lir::cost_of(kernel_.body) + 4) / 64;
    return shader_.finish({.name = tiling_.name(),
                           .workgroups = kernel_.extents[batch_axis] * down * across,
                           .busy_cycles = steps * tiling_.step_cycles() + epilogue_cycles,
                           .waiting_cycles = (steps + 2) * (memory_latency_cycles / 2)});
  }

 private:
  Value size(Expr e) { return Body(shader_, scalar_).narrow_index(e); }

  Int piece_along_depth(const lir::Access& access, bool depth_is_outer) const {
    return depth_is_outer ? 1 : 16 / bytes_of(kernel_.buffers[product_.blocks ? product_.lhs.buffer : access.buffer]);
  }

  // Neighbouring workgroups go down the rows, and so share their weights in the cache.
  void find_tile(Expr down, Expr across) {
    const Value tiles_down = convert(size(down), DType::u32);
    const Value tiles_across = convert(size(across), DType::u32);
    const Value row_tile = convert(shader_.workgroup % tiles_down, DType::i32);
    batch_ = shader_.workgroup / tiles_down / tiles_across;
    first_column_ = convert(shader_.workgroup / tiles_down % tiles_across, DType::i32) * tiling_.columns;
    first_row_ = product_.has_experts ? row_tile : row_tile * tiling_.rows;
    end_row_ = product_.has_experts ? row_tile + 1 : size(kernel_.extents[row_axis]);
    if (product_.runs) find_run(row_tile);
  }

  /// By binary search, the last run whose first tile is not after ours. See `Product::expert_tiles`.
  void find_run(const Value& row_tile) {
    const Value starts = Body(shader_, scalar_).address(product_.runs->starts);
    const auto start_of = [&](const Value& run) {
      return convert(shader_.load(starts + run * sizeof(Int), 4).front(), DType::i32);
    };
    const auto first_tile_of = [&](const Value& run) { return start_of(run) / tiling_.rows + run; };
    const Int count = product_.runs->count;
    Value run = shader_.number(0, DType::i32);
    for (auto step = static_cast<Int>(std::bit_floor<std::uint64_t>(count)); step > 0; step /= 2) {
      const Value later = min(run + step, count - 1);
      run = select(first_tile_of(later) <= row_tile, later, run);
    }
    first_row_ = start_of(run) + (row_tile - first_tile_of(run)) * tiling_.rows;
    end_row_ = start_of(run + 1);
    shader_.return_if(first_row_ >= end_row_);
  }

  /// The first row of a tile chooses its expert.
  Body in_tile(const lir::Vectorized& body, int lanes = 1) {
    return Body(shader_, body, lanes)
        .with(kernel_.coordinate(batch_axis), batch_)
        .with(kernel_.coordinate(row_axis), first_row_);
  }

  TileOperand operand(const gpu::FlatDepth& flat, int axis) {
    const bool is_lhs = axis == row_axis;
    const lir::Access& access = is_lhs ? flat.product().lhs : flat.product().rhs;
    const bool depth_is_outer = is_lhs ? product_.lhs_depth_is_outer : product_.rhs_depth_is_outer;
    const Int piece = piece_along_depth(access, depth_is_outer);
    const auto fetch = [=, this, &flat, &access](const Value& line_in_tile, const Value& term) {
      const Value line = line_in_tile + (is_lhs ? first_row_ : first_column_);
      const Value end = is_lhs ? end_row_ : columns_;
      Body at = in_tile(flat.body)
                    .with(kernel_.coordinate(axis), min(line, end - 1))
                    .with(flat.k, convert(term, DType::u32) / piece);
      const Value exists = both((line < end) & (term < depth_), at.exists(access));
      return shader_.load_or_zeros(at.address(access, 0, flat.k), 16, exists);
    };
    return plain_operand(tiling_, kernel_.buffers[access.buffer], depth_is_outer, fetch);
  }

  TileOperand decoded_weights() {
    const Value matrix = in_tile(scalar_).address(product_.rhs);
    const BlockLayout& layout = *product_.blocks;
    return {.piece = slab_size,
            .fetch =
                [=, this, &layout](const Value& line, const Value& term) {
                  const Value column = line + first_column_;
                  return fetch_slab(shader_, layout, matrix, *gpu::depth_of(kernel_).constant(), column,
                                    term / slab_size, (column < columns_) & (term < depth_));
                },
            .decode =
                [this, &layout](const Values& words) {
                  return shared_words_of(Slab(layout.format, words).weights(), tiling_.element);
                }};
  }

  void finish(TileProduct& tile) {
    const int lanes = gpu::lanes_for(kernel_, column_axis);
    const lir::Vectorized body = lir::vectorize(kernel_, column_axis, lanes);
    const int groups = tiling_.columns / lanes;
    shader_.loop(0, tiling_.rows / tiling_.slice_rows(), 1, [&](const Value& slice) {
      tile.publish(slice);
      shader_.loop(shader_.thread, tiling_.slice_rows() * groups, shader_.threads, [&](const Value& number) {
        const Value row = first_row_ + slice * tiling_.slice_rows() + number / groups;
        const Value column = number % groups * lanes;
        shader_.when((row < end_row_) & (first_column_ + column < columns_), [&] {
          Body epilogue = in_tile(body, lanes)
                              .with(kernel_.coordinate(row_axis), row)
                              .with(body.group, convert(first_column_ + column, DType::u32) / lanes);
          Values sums;
          for (int lane = 0; lane < lanes; ++lane) sums.push_back(tile.sum_at(number / groups, column + lane));
          epilogue.set(kernel_.find(lir::Instruction::Kind::product), sums);
          epilogue.store_all({0});
        });
      });
    });
  }

  const Kernel& kernel_;
  const Product& product_;
  const Tiling tiling_;
  KernelShader shader_;
  const lir::Vectorized scalar_;
  const Value columns_;
  const Value depth_;
  Value batch_;
  Value first_row_;
  Value end_row_;
  Value first_column_;
};

}  // namespace

Schedules schedule_product(const Kernel& kernel, const Settings& settings) {
  const auto& product = kernel.as<Product>();
  Schedules schedules;
  if (suits_matvec(kernel)) schedules.push_back(schedule_matvec(kernel, settings));
  if (is_only_matvec(kernel)) return schedules;
  const Int most_lines = std::min(kernel.extents[row_axis].range().high, kernel.extents[column_axis].range().high);
  for (const int side : tile_sides) {
    const Tiling tiling = tiling_for(settings.target, product.element, side, side, product.blocks ? slab_size : 1);
    // The largest tile's sums would not fit in registers.
    const bool has_many_sums =
        tiling.element == DType::f64 || (tiling.element == DType::f32 && lir::is_long_depth(gpu::depth_of(kernel)));
    const bool is_too_large = most_lines <= side / 2 || tiling.shared_words() * 4 > max_shared_bytes ||
                              (has_many_sums && side == tile_sides.back());
    if (side == tile_sides.front() || !is_too_large)
      schedules.push_back(TiledProduct(kernel, settings, tiling).build());
  }
  return schedules;
}

}  // namespace ferrule::vulkan
