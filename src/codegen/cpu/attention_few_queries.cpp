// Attention for a few queries, as in decoding. It is bound by reading the keys and values, so it streams each once.
//
// Heads that share their keys and values form a group, and each query of each of them is a row. A task takes a group,
// or some of its rows if there are fewer groups than threads. A row's arithmetic is the same in any task.
//
// The first pass multiplies with lanes along the keys' width, and folds the sums so that lanes run along a block of
// keys, for the logits. The second weighs the values, with lanes along their width. While a block is multiplied, a
// later one is prefetched.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "codegen/cpu/attention.hpp"
#include "codegen/cpu/tile.hpp"

namespace ferrule::cpu {
namespace {

using lir::Attention, lir::Instruction, lir::Kernel;
using enum Attention::Axis;

constexpr Int max_group = 64;
constexpr Int max_tile_rows = 4;
constexpr int max_tile_vectors = 8;
constexpr int unroll = 4;
constexpr int line_bytes = 64;
// Blocks are summed in spans of this many first, so that a long sum loses less to rounding.
constexpr int blocks_per_span = 16;
// So many keys take about as long to multiply as one takes to come from memory.
constexpr int keys_ahead = 32;
constexpr int noted_keys = 2 * keys_ahead;

/// The most neighbouring heads that read the same keys and values.
Int group_size(const Kernel& kernel) {
  const Int divisor = kernel.extents[head_axis].divisor();
  for (Int size = std::min(divisor, max_group); size > 1; --size) {
    if (divisor % size != 0) continue;
    const lir::Vectorized by_head = lir::vectorize(kernel, head_axis, size);
    const Attention& grouped = by_head.kernel.as<Attention>();
    if (!by_head.varies_in(grouped.scores.front().keys.access.offset) &&
        !by_head.varies_in(grouped.values.access.offset))
      return size;
  }
  return 1;
}

/// Of as many vectors as they have lanes: lane i is the sum of vector i.
Operand sums_of(Function& f, Operands vectors) {
  const int lanes = vectors.front().type.lanes;
  for (int half = lanes / 2; half > 0; half /= 2) {
    std::vector<int> kept;
    std::vector<int> crossed;
    for (int lane = 0; lane < lanes; ++lane) {
      const bool is_second = (lane & half) != 0;
      kept.push_back(is_second ? lanes + lane : lane);
      crossed.push_back(is_second ? lanes + lane - half : lane + half);
    }
    for (int i = 0; i < half; ++i) {
      const Operand own = f.shuffle(vectors[i], vectors[i + half], kept);
      vectors[i] = f.binary("fadd", own, f.shuffle(vectors[i], vectors[i + half], crossed));
    }
  }
  return vectors.front();
}

class FewQueriesSchedule {
 public:
  FewQueriesSchedule(Function& f, const Kernel& kernel)
      : f_(f),
        kernel_(kernel),
        attention_(kernel.as<Attention>()),
        lanes_(f.target.lanes),
        vector_(f32.times(lanes_)),
        group_(group_size(kernel)),
        // A length that is not fixed is most often 1.
        tile_rows_(static_cast<int>(std::bit_ceil<std::size_t>(
            std::clamp<Int>(group_ * std::max<Int>(kernel.extents[query_axis].range().low, 1), 1, max_tile_rows)))),
        key_width_(static_cast<int>(*kernel.extents[key_width_axis].constant())),
        value_width_(static_cast<int>(*kernel.extents[value_width_axis].constant())),
        plain_(lir::vectorize(kernel, std::nullopt, 1)),
        by_key_(lir::vectorize(kernel, key_axis, lanes_)),
        by_column_(lir::vectorize(kernel, value_width_axis, lanes_)) {}

  Schedule build() {
    const Expr groups = sym::floor_div(kernel_.extents[head_axis], group_);
    const Expr rows = kernel_.extents[query_axis] * group_;
    const Expr tiles = sym::ceil_div(rows, tile_rows_);
    const Expr parts = sym::min(sym::ceil_div(thread_count(kernel_), sym::max(groups, 1)), tiles);
    const Expr most_rows = sym::ceil_div(tiles, sym::max(parts, 1)) * tile_rows_;
    const Expr blocks = sym::ceil_div(kernel_.extents[key_axis], lanes_);
    starts_ = f_.stack(Int{noted_keys} * 2 * 8);

    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter sizes = plain();
      const Operands position = split_task(f_, sizes, task, {groups, parts});
      const auto first_row_of = [&](const Operand& part) {
        return f_.mul(f_.binary("udiv", f_.mul(part, sizes.index(tiles)), sizes.index(parts)), tile_rows_);
      };
      first_head_ = f_.mul(position[0], group_);
      queries_ = sizes.index(kernel_.extents[query_axis]);
      first_row_ = first_row_of(position[1]);
      padded_rows_ = f_.sub(first_row_of(f_.add(position[1], 1)), first_row_);
      rows_ = f_.min(padded_rows_, f_.sub(sizes.index(rows), first_row_));
      keys_ = seen_keys(f_, plain(), kernel_, {first_head_, group_}, {0, queries_}, lanes_);
      blocks_ = f_.binary("udiv", f_.add(keys_.count, lanes_ - 1), lanes_);

      start_rows();
      compute_logits();
      multiply_by_values();
      finish();
    });
    return {.tasks = groups * parts,
            .cycles_per_task =
                (kernel_.extents[key_axis] + 8) * (most_rows + 4) * (vectors_in(key_width_ + value_width_) + 2),
            .scratch_bytes = most_rows * (blocks + field_start(Field::end)) * vector_.bytes()};
  }

 private:
  /// In scratch memory each row has these, in whole vectors. After all rows come the logits, block by block.
  enum class Field : std::uint8_t { query, peak, total, span_total, result, span_result, end };

  int vectors_in(int width) const { return (width + lanes_ - 1) / lanes_; }
  int field_start(Field field) const {
    const std::array sizes{vectors_in(key_width_), 1, 1, 1, vectors_in(value_width_), vectors_in(value_width_)};
    return std::accumulate(sizes.begin(), sizes.begin() + static_cast<int>(field), 0);
  }
  Operand vector_in(const Operand& start, const Operand& number) {
    return f_.address(start, f32, f_.mul(number, lanes_));
  }
  Operand row_after(const Operand& field, const Operand& rows) {
    return vector_in(field, f_.mul(rows, field_start(Field::end)));
  }
  Operand field_of(const Operand& row, Field field) {
    return row_after(vector_in(f_.scratch, field_start(field)), row);
  }
  Operand logits_of(const Operand& block, const Operand& row) {
    return vector_in(field_of(padded_rows_, Field::query), f_.add(f_.mul(block, padded_rows_), row));
  }
  void add_to(const Operand& place, const Operand& term) {
    f_.store(f_.binary("fadd", f_.load(vector_, place), term), place);
  }

  BodyEmitter plain() { return {f_, plain_, 1}; }
  DType type_of(const Attention::Operand& operand) const { return kernel_.buffers[operand.access.buffer]; }

  /// The head and the query of one of the task's rows. Those that fill up the last tile repeat the last one.
  Operands position_of(const Operand& row) {
    const Operand number = f_.add(first_row_, f_.min(row, f_.sub(rows_, 1)));
    if (group_ == 1) return {first_head_, number};
    return {f_.add(first_head_, f_.binary("urem", number, group_)), f_.binary("udiv", number, group_)};
  }
  BodyEmitter at_row(const lir::Vectorized& body, const Operand& row) {
    return BodyEmitter(f_, body, lanes_)
        .with({kernel_.coordinate(head_axis), kernel_.coordinate(query_axis)}, position_of(row));
  }

  void start_rows() {
    const Attention::Operand& queries = attention_.scores.front().queries;
    f_.loop(0, padded_rows_, 1, [&](const Operand& row) {
      const Operands position = position_of(row);
      const Operand from = start_of_row(plain(), kernel_, queries, position[0], position[1]);
      f_.loop(0, key_width_, lanes_, [&](const Operand& column) {
        f_.store(load_floats(f_, type_of(queries), from, column, key_width_),
                 f_.address(field_of(row, Field::query), f32, column));
      });
      f_.store(lowest(), field_of(row, Field::peak));
      f_.loop(field_start(Field::total), field_start(Field::end), 1, [&](const Operand& number) {
        f_.store(real(0, vector_), vector_in(field_of(row, Field::query), number));
      });
    });
  }
  Operand lowest() const { return real(-std::numeric_limits<double>::infinity(), vector_); }

  int blocks_ahead() const { return keys_ahead / lanes_; }
  // Where rows of keys or values start is noted some blocks ahead, since they may lie in pages.
  Operand starts_of(const Operand& block) {
    return f_.address(starts_, pointer, f_.binary("and", f_.mul(block, lanes_), noted_keys - 1));
  }
  /// Of a key or a value, and of its scales if it has any.
  struct Starts {
    Operand row;
    Operand scales;
  };
  Operand scales_beside(const Operand& start) { return f_.address(start, pointer, noted_keys); }
  Starts start_in(const Attention::Operand& operand, const Operand& starts, const Operand& key) {
    const Operand place = f_.address(starts, pointer, key);
    return {f_.load(pointer, place), operand.scales ? f_.load(pointer, scales_beside(place)) : Operand()};
  }
  void note_starts(const Attention::Operand& operand, const Operand& block) {
    const Operand starts = starts_of(block);
    f_.loop(0, lanes_, 1, [&](const Operand& i) {
      const Operand key = f_.add(keys_.first, f_.min(f_.add(f_.mul(block, lanes_), i), f_.sub(keys_.count, 1)));
      const Operand place = f_.address(starts, pointer, i);
      f_.store(start_of_row(plain(), kernel_, operand, first_head_, key), place);
      if (!operand.scales) return;
      const Operand scales =
          start_of_row(plain(), kernel_, {*operand.scales, operand.row_axis, operand.width_axis}, first_head_, key);
      f_.prefetch(scales);
      f_.store(scales, scales_beside(place));
    });
  }
  void each_block(const Attention::Operand& operand, const std::function<void(const Operand& block)>& body) {
    f_.when(f_.less(0, blocks_),
            [&] { f_.loop(0, blocks_ahead(), 1, [&](const Operand& block) { note_starts(operand, block); }); });
    f_.loop(0, blocks_, 1, [&](const Operand& block) {
      note_starts(operand, f_.add(block, blocks_ahead()));
      body(block);
    });
  }

  /// Loads vector `base + offset` of a row, and prefetches the same of a row in a later block if it begins a line.
  Operand stream(const Attention::Operand& operand, int width, const Starts& own, const Starts& next,
                 const Operand& base, int offset) {
    const Type type = memory_type(type_of(operand));
    const Operand column = f_.add(f_.mul(base, lanes_), offset * lanes_);
    if (offset * type.times(lanes_).bytes() % line_bytes == 0) f_.prefetch(f_.address(next.row, type, column));
    const Operand elements = load_floats(f_, type_of(operand), own.row, column, width);
    if (!operand.scales) return elements;
    const Type half = memory_type(DType::f16);
    const Operand scale = f_.load(half, f_.address(own.scales, half, f_.binary("udiv", column, slab_size)));
    return f_.binary("fmul", f_.convert("sitofp", elements, "float"), from_memory(f_, scale, DType::f16));
  }

  /// The scores of a tile of rows with a block of keys. Each step has as many sums as a vector has lanes.
  void multiply_keys(const Operand& block, const Operand& first_row) {
    const int tile_keys = lanes_ / tile_rows_;
    const Operand queries = f_.opaque(field_of(first_row, Field::query));
    const Operand scores = logits_of(block, first_row);
    f_.loop(0, lanes_, tile_keys, [&](const Operand& first_key) {
      const Operand starts = f_.address(starts_of(block), pointer, first_key);
      const Operand next_starts = f_.address(starts_of(f_.add(block, blocks_ahead())), pointer, first_key);
      std::vector<Variable> sums;
      for (int i = 0; i < lanes_; ++i) sums.push_back(f_.variable(real(0, vector_)));
      const auto multiply = [&](const Operand& base, int vectors) {
        for (int key = 0; key < tile_keys; ++key) {
          const Attention::Operand& keys = attention_.scores.front().keys;
          const Starts start = start_in(keys, starts, key);
          const Starts next_start = start_in(keys, next_starts, key);
          for (int offset = 0; offset < vectors; ++offset) {
            const Operand part = stream(keys, key_width_, start, next_start, base, offset);
            for (int row = 0; row < tile_rows_; ++row) {
              const Variable& sum = sums[row * tile_keys + key];
              const Operand query = f_.load(vector_, vector_in(row_after(vector_in(queries, base), row), offset));
              f_.set(sum, f_.fma(part, query, f_.get(sum)));
            }
          }
        }
      };
      in_pieces(vectors_in(key_width_), unroll, multiply);

      Operands vectors;
      for (const Variable& sum : sums) vectors.push_back(f_.get(sum));
      const Operand all = sums_of(f_, vectors);
      for (int row = 0; row < tile_rows_; ++row) {
        std::vector<int> own(tile_keys);
        std::iota(own.begin(), own.end(), row * tile_keys);
        f_.store(f_.shuffle(all, all, own), f_.address(vector_in(scores, row), f32, first_key));
      }
    });
  }

  /// Calls `body` with the start and the length of each piece of `count`. Only the last may be shorter than `size`.
  void in_pieces(int count, int size, const std::function<void(const Operand& first, int length)>& body) {
    const int whole = count <= size ? 0 : count / size * size;
    if (whole > 0) f_.loop(0, whole, size, [&](const Operand& first) { body(first, size); });
    if (whole < count) body(whole, count - whole);
  }

  /// Leaves the logits in scratch memory, and in each row what to take from them.
  void compute_logits() {
    each_block(attention_.scores.front().keys, [&](const Operand& block) {
      f_.loop(0, padded_rows_, tile_rows_, [&](const Operand& first_row) { multiply_keys(block, first_row); });
      const Operand number = f_.add(f_.binary("udiv", keys_.first, lanes_), block);
      f_.loop(0, padded_rows_, 1, [&](const Operand& row) {
        const Operand place = logits_of(block, row);
        for_each_group(f_, at_row(by_key_, row), by_key_.group, kernel_.extents[key_axis], lanes_, number,
                       f_.add(number, 1), [&](BodyEmitter& group, const Operand&) {
                         group.set(kernel_.find(Instruction::Kind::score), f_.load(vector_, place));
                         const Operand logit = f_.splat(group.value(kernel_.logit()), lanes_);
                         f_.store(group.mask() ? f_.select(*group.mask(), logit, lowest()) : logit, place);
                       });
        const Operand logit = f_.load(vector_, place);
        const Operand peak = f_.load(vector_, field_of(row, Field::peak));
        f_.store(f_.select(f_.compare("fcmp ogt", logit, peak), logit, peak), field_of(row, Field::peak));
      });
    });
    f_.loop(0, padded_rows_, 1, [&](const Operand& row) {
      const Operand peak = across_lanes(f_, Scalar::max, DType::f32, f_.load(vector_, field_of(row, Field::peak)));
      f_.store(shift_for(f_, attention_, peak), field_of(row, Field::peak));
    });
  }

  /// Adds a block's weighted values to a tile of rows.
  void weigh_values(const Operand& block, const Operand& first_row) {
    const Operand weights = f_.opaque(logits_of(block, first_row));
    const Operand count = f_.min(f_.sub(keys_.count, f_.mul(block, lanes_)), lanes_);
    const Operand starts = starts_of(block);
    const Operand next_starts = starts_of(f_.add(block, blocks_ahead()));
    const int tile_vectors = std::min(lanes_ / tile_rows_, max_tile_vectors);
    in_pieces(vectors_in(value_width_), tile_vectors, [&](const Operand& base, int vectors) {
      Tile tile(f_, DType::f32, tile_rows_, vectors);
      f_.loop(0, count, 1, [&](const Operand& key) {
        const Starts start = start_in(attention_.values, starts, key);
        const Starts next_start = start_in(attention_.values, next_starts, key);
        tile.accumulate(
            [&](int row) { return f_.load(f32, vector_in(f_.address(weights, f32, key), row)); },
            [&](int offset) { return stream(attention_.values, value_width_, start, next_start, base, offset); });
      });
      const Operand sums = f_.stack(Int{tile_rows_} * vectors * vector_.bytes());
      tile.store(sums);
      const Operand results = vector_in(field_of(first_row, Field::span_result), base);
      for (int i = 0; i < tile_rows_ * vectors; ++i)
        add_to(vector_in(row_after(results, i / vectors), i % vectors), f_.load(vector_, vector_in(sums, i)));
    });
  }

  void end_span() {
    f_.loop(0, padded_rows_, 1, [&](const Operand& row) {
      const auto move = [&](const Operand& from, const Operand& to) {
        add_to(to, f_.load(vector_, from));
        f_.store(real(0, vector_), from);
      };
      move(field_of(row, Field::span_total), field_of(row, Field::total));
      f_.loop(0, vectors_in(value_width_), 1, [&](const Operand& number) {
        move(vector_in(field_of(row, Field::span_result), number), vector_in(field_of(row, Field::result), number));
      });
    });
  }

  void multiply_by_values() {
    each_block(attention_.values, [&](const Operand& block) {
      f_.loop(0, padded_rows_, 1, [&](const Operand& row) {
        const Operand place = logits_of(block, row);
        const Operand logit = f_.load(vector_, place);
        const Operand weight = exponential(f_, f_.binary("fsub", logit, f_.load(f32, field_of(row, Field::peak))));
        f_.store(weight, place);
        add_to(field_of(row, Field::span_total), weight);
      });
      f_.loop(0, padded_rows_, tile_rows_, [&](const Operand& first_row) { weigh_values(block, first_row); });
      const Operand done = f_.add(block, 1);
      const Operand fills_span = f_.compare("icmp eq", f_.binary("urem", done, blocks_per_span), 0);
      f_.when(f_.binary("or", fills_span, f_.compare("icmp eq", done, blocks_)), [&] { end_span(); });
    });
  }

  void finish() {
    f_.loop(0, rows_, 1, [&](const Operand& row) {
      const Operand total = across_lanes(f_, Scalar::add, DType::f32, f_.load(vector_, field_of(row, Field::total)));
      const Operand inverse = inverse_of_total(f_, total);
      for_each_group(f_, at_row(by_column_, row), by_column_.group, value_width_, lanes_, 0, vectors_in(value_width_),
                     [&](BodyEmitter& group, const Operand& number) {
                       const Operand sum = f_.load(vector_, vector_in(field_of(row, Field::result), number));
                       group.set(kernel_.find(Instruction::Kind::product), normalized(f_, attention_, sum, inverse));
                       group.store();
                     });
    });
  }

  Function& f_;
  const Kernel& kernel_;
  const Attention& attention_;
  const int lanes_;
  const Type vector_;
  const Int group_;
  const int tile_rows_;
  const int key_width_;
  const int value_width_;
  const lir::Vectorized plain_;
  const lir::Vectorized by_key_;
  const lir::Vectorized by_column_;
  Operand starts_;
  // Of the task at hand.
  Operand first_head_;
  Operand queries_;
  Operand first_row_;
  Operand rows_;
  Operand padded_rows_;
  Run keys_;
  Operand blocks_;
};

}  // namespace

Schedule emit_few_queries(Function& f, const Kernel& kernel) { return FewQueriesSchedule(f, kernel).build(); }

}  // namespace ferrule::cpu
