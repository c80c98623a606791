// Products and convolutions, with a workgroup for each tile. Operands are gathered piece by piece through any view, and
// quantized weights are decoded on their way to shared memory.
#include "codegen/gpu/depth.hpp"
#include "codegen/gpu/lanes.hpp"
#include "codegen/vulkan/partials.hpp"
#include "codegen/vulkan/schedules.hpp"
#include "codegen/vulkan/slabs.hpp"
#include "codegen/vulkan/tiles.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

constexpr std::array tile_sides{32, 64, 128};
constexpr Int least_part_terms = 256;
// So much of one operand stays in any GPU's cache.
constexpr Int cached_bytes = 2 << 20;

class TiledProduct {
 public:
  TiledProduct(const Kernel& kernel, const Settings& settings, const Tiling& tiling)
      : kernel_(kernel),
        product_(kernel.as<Product>()),
        tiling_(tiling),
        shader_(kernel, settings, tiling.threads),
        scalar_(lir::vectorize(kernel, std::nullopt, 1)),
        columns_(size(kernel.extents[column_axis])),
        steps_(sym::ceil_div(gpu::depth_of(kernel), tiling.depth)),
        end_term_(size(gpu::depth_of(kernel))) {}

  Schedule build() {
    const Expr rows = kernel_.extents[row_axis];
    const Expr down =
        product_.has_experts ? product_.expert_tiles(rows, tiling_.rows) : sym::ceil_div(rows, tiling_.rows);
    const Expr across = sym::ceil_div(kernel_.extents[column_axis], tiling_.columns);
    const Expr tiles = kernel_.extents[batch_axis] * down * across;
    const Expr most_parts = sym::floor_div(gpu::depth_of(kernel_), least_part_terms);
    can_split_ = most_parts.range().high > 1 && tiles.range().low <= max_split_workgroups / 2;
    find_tile(down, across);
    Value first_term = 0;
    if (can_split_) {
      const Value terms = (size(steps_) + shader_.parts - 1) / shader_.parts * tiling_.depth;
      first_term = shader_.part * terms;
      end_term_ = min(first_term + terms, end_term_);
    } else if (const std::optional<Int> depth = gpu::depth_of(kernel_).constant()) {
      end_term_ = *depth;
    }

    const gpu::FlatDepth lhs(kernel_, piece_along_depth(product_.lhs, product_.lhs_depth_is_outer));
    const gpu::FlatDepth rhs(kernel_, piece_along_depth(product_.rhs, product_.rhs_depth_is_outer));
    TileProduct tile(shader_, tiling_, lir::is_long_depth(gpu::depth_of(kernel_)));
    tile.multiply(first_term, end_term_, operand(lhs, row_axis),
                  product_.blocks ? decoded_weights() : operand(rhs, column_axis));
    finish(tile);

    return shader_.finish({.name = tiling_.name(),
                           .workgroups = tiles,
                           .most_parts = can_split_ ? most_parts : 1,
                           .partial_bytes = partial_bytes(),
                           .estimate = estimate()});
  }

 private:
  Value size(Expr e) { return Body(shader_, scalar_).narrow_index(e); }

  /// Fitted to the products of transformers and convolutional networks on an H100.
  Estimate estimate() const {
    const Int sums = Int{tiling_.rows} * tiling_.columns;
    return {.steps = steps_,
            .step_work = tiling_.step_cycles(),
            .step_latency = memory_latency_cycles / 3,
            .other_work = sums * (lir::cost_of(kernel_.body) + 16) / 64,
            .other_latency = memory_latency_cycles,
            .resident = sums >= 128 * 128 ? 1
                        : sums >= 64 * 64 ? 4
                                          : 8};
  }

  Int piece_along_depth(const lir::Access& access, bool depth_is_outer) const {
    return depth_is_outer ? 1 : 16 / bytes_of(kernel_.buffers[product_.blocks ? product_.lhs.buffer : access.buffer]);
  }

  // Neighbouring workgroups go down the rows, and so share their weights in the cache. If all the weights stay there
  // anyway, they go across, and share their rows.
  void find_tile(Expr down, Expr across) {
    const Expr weights = kernel_.extents[column_axis] * gpu::depth_of(kernel_);
    const bool goes_across = !product_.has_experts && weights.range().high <= cached_bytes / bytes_of(product_.element);
    const Value near_count = convert(size(goes_across ? across : down), DType::u32);
    const Value far_count = convert(size(goes_across ? down : across), DType::u32);
    const Value near = convert(shader_.workgroup % near_count, DType::i32);
    const Value far = convert(shader_.workgroup / near_count % far_count, DType::i32);
    const Value row_tile = goes_across ? far : near;
    batch_ = kernel_.extents[batch_axis] == 1 ? 0 : shader_.workgroup / near_count / far_count;
    first_column_ = (goes_across ? near : far) * tiling_.columns;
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
    // Where steps are whole, terms past the last are loaded but never multiplied. Lines past the last repeat it.
    const Expr depth = gpu::depth_of(kernel_);
    const bool has_whole_steps = depth.range().low > 0 && depth.divisor() % tiling_.depth == 0;
    const auto fetch = [=, this, &flat, &access](const Value& line_in_tile, const Value& wanted) {
      const Value line = line_in_tile + (is_lhs ? first_row_ : first_column_);
      const Value end = is_lhs ? end_row_ : columns_;
      const Value term = has_whole_steps ? min(wanted, end_term_ - typed(shader_, 1, DType::i32)) : wanted;
      Body at = in_tile(flat.body)
                    .with(kernel_.coordinate(axis), min(line, end - 1))
                    .with(flat.k, convert(term, DType::u32) / piece);
      const Value exists =
          both(both(depth_is_outer ? line < end : 1, has_whole_steps ? 1 : term < end_term_), at.exists(access));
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
                                    term / slab_size, (column < columns_) & (term < end_term_));
                },
            .decode =
                [this, &layout](const Values& words) {
                  return shared_words_of(Slab(layout.format, words).weights(), tiling_.element);
                }};
  }

  Int partial_bytes() const { return bytes_of(tiling_.sum_type(), tiling_.rows * tiling_.columns); }

  /// All workgroups of the tile but the last end here.
  void store_part(TileProduct& tile, const Partials& partials) {
    const DType type = tiling_.sum_type();
    const int lanes = 16 / bytes_of(type);
    const int slice_sums = tiling_.slice_rows() * tiling_.columns;
    shader_.loop(0, tiling_.rows / tiling_.slice_rows(), 1, [&](const Value& slice) {
      tile.publish(slice);
      shader_.loop(shader_.thread * lanes, slice_sums, shader_.threads * lanes, [&](const Value& number) {
        const Values sums = tile.sums_at(number / tiling_.columns, number % tiling_.columns, lanes);
        partials.store((slice * slice_sums + number) * bytes_of(type), pack(sums, type));
      });
    });
    partials.leave_unless_last();
  }

  Values sums_of_parts(const Partials& partials, const Value& row, const Value& column, int lanes) {
    constexpr int parts_in_flight = 4;
    const DType type = tiling_.sum_type();
    const Value offset = (row * tiling_.columns + column) * bytes_of(type);
    const Variables totals = variables(lanes, shader_.number(0, type));
    shader_.loop(0, shader_.parts, parts_in_flight, [&](const Value& first) {
      Values sums = values_of(totals);
      for (int i = 0; i < parts_in_flight; ++i) {
        const Values partial = unpack(partials.load(first + i, offset, bytes_of(type, lanes)), type, lanes);
        for (int lane = 0; lane < lanes; ++lane) sums[lane] = sums[lane] + partial[lane];
      }
      set_all(totals, sums);
    });
    return values_of(totals);
  }

  // Each thread takes some groups of lanes at a time, and starts all their loads before it waits for their sums.
  void finish(TileProduct& tile) {
    const Partials partials(shader_, partial_bytes());
    const Value is_whole = can_split_ ? shader_.parts == 1 : 1;
    shader_.when(is_whole, [] {}, [&] { store_part(tile, partials); });

    const int lanes = gpu::lanes_for(kernel_, column_axis);
    const lir::Vectorized body = lir::vectorize(kernel_, column_axis, lanes);
    const int groups = tiling_.columns / lanes;
    const int slice_groups = tiling_.slice_rows() * groups;
    const int threads = std::min(shader_.threads, slice_groups);
    const int together = std::min(loads_rows() ? 2 : 1, slice_groups / threads);
    shader_.loop(shader_.number(0, DType::u32), tiling_.rows * groups, together * threads, [&](const Value& first) {
      const auto row_of = [&](int i) { return (first + i * threads + shader_.thread % threads) / groups; };
      const Value column = shader_.thread % groups * lanes;
      std::vector<Body> epilogues;
      for (int i = 0; i < together; ++i) {
        epilogues.push_back(
            in_tile(body, lanes)
                .with(kernel_.coordinate(row_axis), min(first_row_ + row_of(i), end_row_ - 1))
                .with(body.group, convert(min(first_column_ + column, columns_ - 1), DType::u32) / lanes));
        epilogues.back().load_ahead();
      }
      shader_.when(both(is_whole, first % slice_groups == 0), [&] { tile.publish(first / slice_groups); });
      for (int i = 0; Body & epilogue : epilogues) {
        const Value row = row_of(i++);
        const Value exists = (first_row_ + row < end_row_) & (first_column_ + column < columns_);
        shader_.when(both(threads == shader_.threads ? 1 : shader_.thread < threads, exists), [&] {
          const Variables sums = variables(lanes, shader_.number(0, tiling_.sum_type()));
          shader_.when(
              is_whole, [&] { set_all(sums, tile.sums_at(row % tiling_.slice_rows(), column, lanes)); },
              [&] { set_all(sums, sums_of_parts(partials, row, column, lanes)); });
          epilogue.set(kernel_.find(lir::Instruction::Kind::product), values_of(sums));
          epilogue.store_all({0});
        });
      }
    });
  }

  /// Whether the epilogue reads more than one row, which would stay in the cache.
  bool loads_rows() const {
    return std::ranges::any_of(kernel_.body, [&](const lir::Instruction& each) {
      return each.kind == lir::Instruction::Kind::load &&
             gpu::terms_with(each.access.offset, kernel_.coordinate(row_axis)) != 0;
    });
  }

  const Kernel& kernel_;
  const Product& product_;
  const Tiling tiling_;
  KernelShader shader_;
  const lir::Vectorized scalar_;
  const Value columns_;
  const Expr steps_;
  Value end_term_;
  bool can_split_ = false;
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
    const bool is_too_large = most_lines <= side / 2 || tiling.shared_words() * 4 >= settings.target.shared_bytes() ||
                              (has_many_sums && side == tile_sides.back());
    if (side == tile_sides.front() || !is_too_large)
      schedules.push_back(TiledProduct(kernel, settings, tiling).build());
  }
  return schedules;
}

}  // namespace ferrule::vulkan
