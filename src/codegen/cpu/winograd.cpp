// 3 x 3 convolution by Winograd's minimal filtering: `ops/winograd.cpp` has the mathematics.
//
// A task is a block of tiles and one panel of output channels. The block's transformed input is kept in scratch memory
// for as long as the next task has the same block. Each point of the transformed tile is then one small product over
// the input channels, and the transform back feeds the epilogue. A tile whose results are not all finite is computed
// again, directly.
#include "ops/winograd.hpp"
#include "codegen/cpu/panel.hpp"
#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel, lir::Winograd;
using enum Winograd::Axis;

// A multiple of every register tile's height, and few enough for the transformed input to stay near the cache.
constexpr Int block_tiles = 24;

constexpr int kernel_side = 3;
constexpr double small = ir::winograd_small_point;
constexpr double large = ir::winograd_large_point;

class WinogradSchedule {
 public:
  WinogradSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        lanes_(target.lanes),
        side_(static_cast<int>(*kernel.extents[point_row].constant())),
        channels_(*kernel.extents[channels].constant()),
        weights_(kernel.buffers[kernel.as<Winograd>().transformed_kernels.buffer]),
        f_(target),
        product_(f_, kernel.extents[outputs], DType::f32, weights_),
        panels_(lir::vectorize(kernel, outputs, product_.width)),
        epilogue_(lir::vectorize(kernel, outputs, lanes_)),
        tile_extents_{kernel.extents[image], kernel.extents[tile_row], kernel.extents[tile_column]} {}

  Schedule build() {
    const Expr tiles = sym::product(tile_extents_);
    const int rows = product_.shape.rows;
    // Blocks are as even as whole register tiles allow.
    const Expr groups = sym::ceil_div(tiles, rows);
    const Expr blocks = sym::ceil_div(groups, most_tiles() / rows);
    const Exprs task_extents{blocks, panels_.kernel.extents[outputs]};
    const Variable transformed_block = f_.variable(-1);
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes(f_, panels_, product_.width);
      const Operands position = split_task(f_, sizes, task, task_extents);
      const auto first_tile_of = [&](const Operand& block) {
        return f_.mul(f_.binary("udiv", f_.mul(block, sizes.index(groups)), sizes.index(blocks)), rows);
      };
      first_tile_ = first_tile_of(position[0]);
      count_ = f_.sub(f_.min(first_tile_of(f_.add(position[0], 1)), sizes.index(tiles)), first_tile_);
      f_.when(f_.compare("icmp ne", f_.get(transformed_block), position[0]), [&] { transform_input(); });
      f_.set(transformed_block, position[0]);
      multiply(position[1]);
      transform_output(position[1]);
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(task_extents),
            .cycles_per_task = sym::min(tiles, block_tiles) * (points() * channels_ * product_.shape.vectors),
            .scratch_bytes = points() * (input_plane() + output_plane()) * 4,
            .tasks_that_share = task_extents[1]};
  }

 private:
  Int points() const { return Int{side_} * side_; }
  Int most_tiles() const { return block_tiles + product_.shape.rows; }
  // In floats. The spare line keeps the planes out of each other's cache sets.
  Int input_plane() const { return most_tiles() * channels_ + 16; }
  Int output_plane() const { return most_tiles() * product_.width + 16; }
  Operand input_at(const Operand& point, const Operand& tile) {
    return f_.address(f_.scratch, f32, f_.add(f_.mul(tile, channels_), f_.mul(point, input_plane())));
  }
  Operand output_at(const Operand& point, const Operand& tile) {
    return f_.address(input_at(points(), 0), f32, f_.add(f_.mul(tile, product_.width), f_.mul(point, output_plane())));
  }

  Operand plus(const Operand& a, const Operand& b) { return f_.binary("fadd", a, b); }
  Operand minus(const Operand& a, const Operand& b) { return f_.binary("fsub", a, b); }
  /// a + factor * b
  Operand plus(const Operand& a, double factor, const Operand& b) { return f_.fma(real(factor), b, a); }

  Operands forward(const Operands& d) {
    if (side_ == 4) return {minus(d[0], d[2]), plus(d[1], d[2]), minus(d[2], d[1]), minus(d[1], d[3])};
    const Operand even_small = plus(d[4], -large * large, d[2]);
    const Operand odd_small = plus(d[3], -large * large, d[1]);
    const Operand even_large = plus(d[4], -small * small, d[2]);
    const Operand odd_large = plus(d[3], -small * small, d[1]);
    return {plus(even_large, -large * large, plus(d[2], -small * small, d[0])),
            plus(even_small, small, odd_small),
            plus(even_small, -small, odd_small),
            plus(even_large, large, odd_large),
            plus(even_large, -large, odd_large),
            plus(plus(d[5], -small * small, d[3]), -large * large, odd_large)};
  }

  Operands backward(const Operands& m) {
    const Operand even_one = plus(m[1], m[2]);
    const Operand odd_one = minus(m[1], m[2]);
    if (side_ == 4) return {plus(m[0], even_one), minus(odd_one, m[3])};
    const Operand even_two = plus(m[3], m[4]);
    const Operand odd_two = minus(m[3], m[4]);
    const auto times = [&](double factor, const Operand& x) { return f_.binary("fmul", real(factor), x); };
    return {plus(plus(m[0], even_one), even_two), plus(times(small, odd_one), large, odd_two),
            plus(times(small * small, even_one), large * large, even_two),
            plus(plus(m[5], small * small * small, odd_one), large * large * large, odd_two)};
  }

  /// Transforms the columns of a square, then its rows.
  void both_ways(Operands (WinogradSchedule::*transform)(const Operands&),
                 const std::function<Operand(int point)>& read,
                 const std::function<void(int row, int column, const Operand&)>& write) {
    std::vector<Operands> rows;
    for (int column = 0; column < side_; ++column) {
      Operands values;
      for (int row = 0; row < side_; ++row) values.push_back(read(row * side_ + column));
      values = (this->*transform)(values);
      rows.resize(values.size());
      for (std::size_t row = 0; row < values.size(); ++row) rows[row].push_back(values[row]);
    }
    for (int row = 0; row < std::ssize(rows); ++row) {
      for (int column = 0; const Operand& value : (this->*transform)(rows[row])) write(row, column++, value);
    }
  }

  BodyEmitter at_tile(const BodyEmitter& emitter, const Operands& place) const {
    return emitter.with({kernel_.coordinate(image), kernel_.coordinate(tile_row), kernel_.coordinate(tile_column)},
                        place);
  }

  void transform_input() {
    const Operand starts = f_.stack(points() * 8);
    f_.loop(0, count_, 1, [&](const Operand& tile) {
      BodyEmitter sizes(f_, panels_, product_.width);
      const Operands place = split_task(f_, sizes, f_.add(first_tile_, tile), tile_extents_);
      const BodyEmitter emitter = at_tile(sizes, place).with(kernel_.coordinate(channels), 0);
      f_.loop(0, side_, 1, [&](const Operand& row) {
        for (int column = 0; column < side_; ++column) {
          BodyEmitter point =
              emitter.with(kernel_.coordinate(point_row), row).with(kernel_.coordinate(point_column), column);
          f_.store(point.address_or_zeros(kernel_.as<Winograd>().tiles, channels_),
                   f_.address(starts, pointer, f_.add(f_.mul(row, side_), column)));
        }
      });
      f_.loop(0, channels_, lanes_, [&](const Operand& channel) {
        const Operand target = f_.address(input_at(0, tile), f32, channel);
        both_ways(
            &WinogradSchedule::forward,
            [&](int point) {
              return f_.load(f32.times(lanes_),
                             f_.address(f_.load(pointer, f_.address(starts, pointer, point)), f32, channel));
            },
            [&](int row, int column, const Operand& value) {
              f_.store(value, f_.address(target, f32, (row * side_ + column) * input_plane()));
            });
      });
    });
  }

  void multiply(const Operand& panel) {
    const Operand weights = BodyEmitter(f_, panels_, product_.width)
                                .with(panels_.group, panel)
                                .with(kernel_.coordinate(point_row), 0)
                                .with(kernel_.coordinate(point_column), 0)
                                .with(kernel_.coordinate(channels), 0)
                                .address(panels_.kernel.as<Winograd>().transformed_kernels);
    const Int bytes = channels_ * product_.width * static_cast<Int>(size_of(weights_));
    f_.loop(0, points(), 1, [&](const Operand& point) {
      const Operand slice = f_.address(weights, i8, f_.mul(point, bytes));
      product_.prefetch_during(f_.address(slice, i8, bytes), bytes, count_, channels_);
      const auto fill = [&](Tile& tile, const Operands& rows) {
        Operands starts;
        for (const Operand& row : rows) starts.push_back(input_at(point, row));
        product_.accumulate(tile, starts, slice, channels_, channels_);
        tile.store(output_at(point, rows.front()));
      };
      product_.for_each_tile(0, count_, sym::product(tile_extents_), fill, [](const Operand&, const Operand&) {});
    });
  }

  /// One vector of outputs, for the pixel at this row and column of a tile.
  Operand convolve_directly(const BodyEmitter& tile, const Operand& row, const Operand& column) {
    const Type vector = f32.times(lanes_);
    const Exprs point{kernel_.coordinate(point_row), kernel_.coordinate(point_column), kernel_.coordinate(channels)};
    const Variable sum = f_.variable(real(0, vector));
    f_.loop(0, kernel_side * kernel_side, 1, [&](const Operand& tap) {
      const Operand down = f_.binary("udiv", tap, kernel_side);
      const Operand across = f_.binary("urem", tap, kernel_side);
      const Operand pixel = tile.with(point, {f_.add(row, down), f_.add(column, across), 0})
                                .address_or_zeros(kernel_.as<Winograd>().tiles, channels_);
      f_.loop(0, channels_, 1, [&](const Operand& channel) {
        const Operand from =
            tile.with(point, {down, across, channel}).address(epilogue_.kernel.as<Winograd>().plain_kernels);
        const Operand weights = tile.mask() ? f_.masked_load(vector, from, *tile.mask()) : f_.load(vector, from);
        f_.set(sum, f_.fma(f_.load(f32, f_.address(pixel, f32, channel)), weights, f_.get(sum)));
      });
    });
    return f_.get(sum);
  }

  void transform_output(const Operand& panel) {
    const int size = side_ - 2;
    const Operand results = f_.stack(Int{size} * size * lanes_ * 4);
    f_.loop(0, count_, 1, [&](const Operand& tile) {
      BodyEmitter sizes(f_, epilogue_, lanes_);
      const Operands place = split_task(f_, sizes, f_.add(first_tile_, tile), tile_extents_);
      const Operand top = f_.mul(place[1], size);
      const Operand left = f_.mul(place[2], size);
      const Operand rows = f_.min(f_.sub(sizes.index(kernel_.extents[height]), top), size);
      const Operand columns = f_.min(f_.sub(sizes.index(kernel_.extents[width]), left), size);
      const auto finish = [&](BodyEmitter& group, const Operand& channel) {
        const Operand sums = f_.address(output_at(0, tile), f32, channel);
        const auto result_at = [&](const Operand& row, const Operand& column) {
          return f_.address(results, f32, f_.mul(f_.add(f_.mul(row, size), column), lanes_));
        };
        const auto for_each_pixel = [&](const std::function<void(const Operand&, const Operand&)>& visit) {
          f_.loop(0, rows, 1, [&](const Operand& row) {
            f_.loop(0, columns, 1, [&](const Operand& column) { visit(row, column); });
          });
        };
        // Zero times a result is NaN unless that is finite.
        Operand poison = real(0);
        both_ways(
            &WinogradSchedule::backward,
            [&](int point) { return f_.load(f32.times(lanes_), f_.address(sums, f32, point * output_plane())); },
            [&](int row, int column, const Operand& value) {
              f_.store(value, f_.address(results, f32, (row * size + column) * lanes_));
              poison = plus(poison, 0, value);
            });
        f_.when(across_lanes(f_, Scalar::bit_or, DType::boolean, f_.compare("fcmp uno", poison, poison)), [&] {
          for_each_pixel([&](const Operand& row, const Operand& column) {
            f_.store(convolve_directly(at_tile(group, place), row, column), result_at(row, column));
          });
        });
        for_each_pixel([&](const Operand& row, const Operand& column) {
          BodyEmitter pixel = group.with(kernel_.coordinate(height), f_.add(top, row))
                                  .with(kernel_.coordinate(width), f_.add(left, column));
          pixel.set(kernel_.find(lir::Instruction::Kind::product), f_.load(f32.times(lanes_), result_at(row, column)));
          pixel.store();
        });
      };
      for_each_group_in_panel(f_, sizes.with(kernel_.coordinate(image), place[0]), epilogue_.group,
                              kernel_.extents[outputs], lanes_, panel, product_.width, finish);
    });
  }

  const Kernel& kernel_;
  const int lanes_;
  const int side_;
  const Int channels_;
  const DType weights_;
  Function f_;
  PanelProduct product_;
  const lir::Vectorized panels_;
  const lir::Vectorized epilogue_;
  const Exprs tile_extents_;
  Operand first_tile_;
  Operand count_;
};

}  // namespace

Schedule schedule_winograd(const Kernel& kernel, const Target& target) {
  return WinogradSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
