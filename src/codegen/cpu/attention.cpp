// Attention, for a block of queries at a time. Its scores never leave the cache.
//
// Lanes run along the queries. So keys and values are only ever broadcast, from wherever they lie, and the softmax
// needs no reduction across lanes. The price is to transpose the block of queries on the way in and its result on the
// way out.
//
// In bf16, a word holds two neighbours along the depth. The second product runs along the keys, so each head's values
// are first transposed in scratch memory, where they stay for the next task, as do its keys.
//
// In f32, keys and values may be stored as f16, and are then widened a few rows at a time.
//
// Keys that a mask hides from the whole block are left out at both ends.
//
// Gradients use the same loops, in f32. They may have a second product of queries and keys, and skip the softmax.
#include "codegen/cpu/attention.hpp"

#include <algorithm>
#include <limits>

#include "codegen/cpu/matrix_unit.hpp"
#include "codegen/cpu/tile.hpp"

namespace ferrule::cpu {
namespace {

using lir::Attention, lir::Kernel;
using lir::Instruction;
using enum Attention::Axis;

constexpr int unroll = 4;
// The values of this many keys stay in the first-level cache while every tile of the result reads them.
constexpr int key_block = 64;

// Every block reads all the keys and values, which come from afar once there are about this many.
constexpr Int many_queries = 512;

DType element_of(const Kernel& kernel) {
  return kernel.buffers[kernel.as<Attention>().scores.front().queries.access.buffer];
}

int query_vectors_for(const Kernel& kernel, const Target& target) {
  if (element_of(kernel) != DType::f32) return 2;
  const auto [fewest, most] = kernel.extents[query_axis].range();
  if (most <= target.lanes) return 1;
  return fewest >= many_queries && target.registers >= 32 ? 4 : 2;
}

class AttentionSchedule {
 public:
  AttentionSchedule(Function& f, const Kernel& kernel)
      : kernel_(kernel),
        lanes_(f.target.lanes),
        query_vectors_(query_vectors_for(kernel, f.target)),
        block_(query_vectors_ * lanes_),
        tile_rows_(std::min(8, (f.target.registers >= 32 ? 24 : 12) / query_vectors_)),
        value_width_(static_cast<int>(*kernel.extents[value_width_axis].constant())),
        element_(element_of(kernel)),
        key_words_(static_cast<int>(*kernel.extents[key_width_axis].constant()) / elements_per_word(element_)),
        second_words_(
            kernel.axes() > second_width_axis ? static_cast<int>(*kernel.extents[second_width_axis].constant()) : 0),
        plain_(lir::vectorize(kernel, std::nullopt, 1)),
        by_query_(lir::vectorize(kernel, query_axis, block_)),
        by_column_(lir::vectorize(kernel, value_width_axis, lanes_)),
        f_(f) {}

  /// Gives all but the text.
  Schedule build() {
    const Exprs task_extents{kernel_.extents[head_axis], by_query_.kernel.extents[query_axis]};
    const bool is_narrow = element_ != DType::f32;
    const Expr padded_keys = sym::round_up(kernel_.extents[key_axis], block_);
    const int result_rows = (value_width_ + block_ - 1) / block_ * block_;
    const Expr value_stride = MatrixUnit::row_stride(sym::floor_div(padded_keys, 2));
    const int near_rows = is_narrow ? 0 : (key_block * round_up(value_width_) + block_ - 1) / block_;
    const Expr square_bytes =
        (padded_keys + tile_rows_ + round_up(key_words_) + result_rows + near_rows) * (block_ * 4);
    const Expr second_bytes =
        second_words_ > 0 ? (padded_keys + tile_rows_ + round_up(second_words_)) * (block_ * 4) : 0;
    const Expr key_bytes = padded_keys * (round_up(key_words_) * 4);
    const Variable packed_head = f_.variable(-1);

    const auto run_task = [&](const Operand& task) {
      BodyEmitter sizes(f_, plain_, 1);
      const Operands position = split_task(f_, sizes, task, task_extents);
      head_ = position[0];
      first_query_ = f_.mul(position[1], block_);
      query_count_ = f_.min(f_.sub(sizes.index(kernel_.extents[query_axis]), first_query_), block_);
      all_keys_ = sizes.index(kernel_.extents[key_axis]);
      const Run seen =
          seen_keys(f_, BodyEmitter(f_, plain_, 1), kernel_, {head_, 1}, {first_query_, query_count_}, block_);
      // Keys are summed in the same blocks whichever queries lie together, so a query's result does not depend on that.
      first_key_ = f_.binary("and", seen.first, -key_block);
      keys_ = f_.add(seen.count, f_.sub(seen.first, first_key_));
      queries_ = f_.scratch;
      results_ = row_of(queries_, round_up(key_words_));
      near_values_ = row_of(results_, result_rows);
      scores_ = row_of(near_values_, near_rows);
      gather_queries(attention().scores.front().queries, key_words_, queries_);
      if (!is_narrow) {
        multiply_keys(attention().scores.front().keys, key_words_, queries_, scores_);
        if (second_words_ > 0) {
          const Operand second_queries = f_.address(f_.scratch, i8, sizes.index(square_bytes));
          second_scores_ = row_of(second_queries, round_up(second_words_));
          gather_queries(attention().scores.back().queries, second_words_, second_queries);
          multiply_keys(attention().scores.back().keys, second_words_, second_queries, second_scores_);
        }
        const Operand peak = compute_logits(position[1]);
        return finish(attention().weighing == ir::Weighing::statistics ? keep_statistics(peak)
                                                                       : multiply_by_values(peak));
      }

      const Packed keys{f_.address(f_.scratch, i8, sizes.index(square_bytes)), round_up(key_words_) * 4, all_keys_,
                        round_up(key_words_)};
      const Packed values{f_.address(keys.start, i8, sizes.index(key_bytes)), sizes.index(value_stride), value_width_,
                          sizes.index(sym::floor_div(padded_keys, 2))};
      f_.when(f_.compare("icmp ne", f_.get(packed_head), head_), [&] {
        pack_keys(keys);
        pack_values(values);
      });
      f_.set(packed_head, head_);
      const Operand pairs = f_.mul(f_.binary("udiv", f_.add(keys_, block_ - 1), block_), block_ / 2);
      multiply_packed({packed_row(keys, first_key_), keys.stride, keys_, keys.words}, queries_, scores_);
      const Operand total = pair_weights(compute_logits(position[1]), pairs);
      multiply_packed({f_.address(values.start, i8, f_.mul(first_key_, 2)), values.stride, values.rows, pairs}, scores_,
                      results_);
      finish(total);
    };
    const auto run_tasks = [&] { f_.loop(f_.begin, f_.end, 1, run_task); };
    if (MatrixUnit::multiplies(element_, f_.target)) {
      MatrixUnit::use(f_, run_tasks);
    } else {
      run_tasks();
    }
    return {.tasks = sym::product(task_extents),
            .cycles_per_task = (kernel_.extents[key_axis] + 8) * (key_words_ + second_words_ + value_width_ + 16),
            .scratch_bytes = square_bytes + (is_narrow ? key_bytes + value_stride * result_rows : second_bytes),
            .tasks_that_share = is_narrow ? task_extents[1] : 1};
  }

 private:
  /// Rows in scratch memory, padded with zeros to whole vectors.
  struct Packed {
    Operand start;
    Operand stride;  ///< In bytes.
    Operand rows;
    Operand words;
  };

  int round_up(int width) const { return (width + lanes_ - 1) / lanes_ * lanes_; }

  /// Scratch matrices have one column for each query of the block.
  Operand row_of(const Operand& matrix, const Operand& row) { return f_.address(matrix, f32, f_.mul(row, block_)); }
  Operand vector_at(const Operand& row, int column) {
    return f_.load(f32.times(lanes_), f_.address(row, f32, column * lanes_));
  }

  const Attention& attention() const { return kernel_.as<Attention>(); }

  Operand start_of_row(const Attention::Operand& operand, const Operand& row) {
    return cpu::start_of_row(BodyEmitter(f_, plain_, 1), kernel_, operand, head_, row);
  }

  void gather_queries(const Attention::Operand& operand, int words, const Operand& into) {
    f_.loop(0, block_, lanes_, [&](const Operand& first) {
      Operands starts;
      for (int i = 0; i < lanes_; ++i)
        starts.push_back(
            start_of_row(operand, f_.add(first_query_, f_.min(f_.add(first, i), f_.sub(query_count_, 1)))));
      f_.loop(0, words, lanes_, [&](const Operand& column) {
        Operands square;
        for (const Operand& start : starts) square.push_back(load_within(f_, f32, start, column, words));
        square = transposed(f_, square);
        for (int i = 0; i < lanes_; ++i) f_.store(square[i], f_.address(row_of(into, f_.add(column, i)), f32, first));
      });
    });
  }

  /// `count` rows times a matrix in scratch memory.
  void multiply_rows(const std::function<Operand(const Operand&)>& row_at, const Operand& count, const Operand& matrix,
                     const Operand& words, std::optional<Int> known_words, const Operand& sums) {
    const Type word = word_type(element_);
    f_.loop(0, count, tile_rows_, [&](const Operand& first) {
      Operands starts;
      for (int i = 0; i < tile_rows_; ++i)
        starts.push_back(f_.opaque(row_at(f_.min(f_.add(first, i), f_.sub(count, 1)))));
      const Operand columns = f_.opaque(matrix);
      Tile tile(f_, element_, tile_rows_, query_vectors_);
      unrolled_loop(f_, words, known_words, unroll, [&](const Operand& base, int offset) {
        tile.accumulate(
            [&](int row) { return f_.load(word, f_.address(f_.address(starts[row], word, base), word, offset)); },
            [&](int column) {
              return f_.reinterpret(vector_at(row_of(row_of(columns, base), offset), column), word.times(lanes_));
            });
      });
      tile.store(row_of(sums, first));
    });
  }

  /// The rows of one head lie pages apart, where the hardware does not foresee them.
  void prefetch_row(const Attention::Operand& operand, const Operand& key, int width) {
    const Operand start = start_of_row(operand, f_.add(f_.min(key, f_.sub(keys_, 1)), first_key_));
    const Int bytes = width * static_cast<Int>(size_of(kernel_.buffers[operand.access.buffer]));
    for (Int line = 0; line < bytes; line += 64) f_.prefetch(f_.address(start, i8, line));
  }

  /// A seen key or value, as f32.
  void copy_row(const Attention::Operand& operand, const Operand& key, int width, const Operand& to) {
    const Operand from = start_of_row(operand, f_.add(key, first_key_));
    for (int column = 0; column < width; column += lanes_)
      f_.store(load_floats(f_, kernel_.buffers[operand.access.buffer], from, column, width),
               f_.address(to, f32, column));
  }

  void multiply_keys(const Attention::Operand& operand, int words, const Operand& queries, const Operand& sums) {
    const bool is_wide = kernel_.buffers[operand.access.buffer] == DType::f32;
    const Operand widened = is_wide ? Operand() : f_.stack(Int{tile_rows_} * round_up(words) * 4);
    const auto row_at = [&](const Operand& key) {
      prefetch_row(operand, f_.add(key, 2 * tile_rows_), words);
      if (is_wide) return start_of_row(operand, f_.add(key, first_key_));
      const Operand to = f_.address(widened, f32, f_.mul(f_.binary("urem", key, tile_rows_), round_up(words)));
      copy_row(operand, key, words, to);
      return to;
    };
    multiply_rows(row_at, keys_, queries, words, words, sums);
  }

  Operand packed_row(const Packed& packed, const Operand& row) {
    return f_.address(packed.start, i8, f_.mul(row, packed.stride));
  }

  void multiply_packed(const Packed& packed, const Operand& matrix, const Operand& sums) {
    if (!MatrixUnit::multiplies(element_, f_.target)) {
      return multiply_rows([&](const Operand& row) { return packed_row(packed, row); }, packed.rows, matrix,
                           packed.words, std::nullopt, sums);
    }
    f_.loop(0, packed.rows, MatrixUnit::side, [&](const Operand& first) {
      MatrixUnit::multiply(f_, {element_, packed_row(packed, first), packed.stride, f_.sub(packed.rows, first), matrix,
                                packed.words, row_of(sums, first)});
    });
  }

  void pack_keys(const Packed& keys) {
    f_.loop(0, all_keys_, 1, [&](const Operand& key) {
      const Operand from = start_of_row(attention().scores.front().keys, key);
      for (int word = 0; word < key_words_; word += lanes_) {
        f_.store(load_within(f_, i32, from, word, key_words_), f_.address(packed_row(keys, key), i32, word));
      }
    });
  }

  Operand word_of(const Operand& low, const Operand& high) {
    return f_.binary("or", f_.convert("zext", low, "i32"),
                     f_.binary("shl", f_.convert("zext", high, "i32"), integer(16, i32)));
  }

  void pack_values(const Packed& values) {
    const Operand starts = f_.stack(Int{lanes_} * 2 * 8);
    f_.loop(0, values.words, lanes_, [&](const Operand& first_pair) {
      f_.loop(0, lanes_ * 2, 1, [&](const Operand& i) {
        const Operand key = f_.add(f_.mul(first_pair, 2), i);
        f_.store(f_.select(f_.less(key, all_keys_), start_of_row(attention().values, f_.min(key, f_.sub(all_keys_, 1))),
                           f_.zeros(Int{value_width_} * 2)),
                 f_.address(starts, pointer, i));
      });
      f_.loop(0, value_width_, lanes_, [&](const Operand& column) {
        const auto row = [&](int i) {
          return load_within(f_, {"i16"}, f_.load(pointer, f_.address(starts, pointer, i)), column, value_width_);
        };
        Operands square;
        for (int i = 0; i < lanes_; ++i) {
          const Operand even = row(2 * i);
          square.push_back(word_of(even, row(2 * i + 1)));
        }
        square = transposed(f_, square);
        for (int i = 0; i < lanes_; ++i)
          f_.store(square[i], f_.address(packed_row(values, f_.add(column, i)), i32, first_pair));
      });
    });
  }

  /// Replaces the logits by words of two keys' weights in bf16, and gives the sum of each query's weights.
  Operand pair_weights(const Operand& peak, const Operand& pairs) {
    const Variable total = f_.variable(real(0, peak.type));
    f_.loop(0, pairs, 1, [&](const Operand& pair) {
      Operands bits;
      for (const int i : {0, 1}) {
        const Operand key = f_.add(f_.mul(pair, 2), i);
        const Operand logit = f_.load(peak.type, row_of(scores_, f_.min(key, f_.sub(keys_, 1))));
        const Operand weight = f_.select(f_.less(key, keys_), exponential(f_, f_.binary("fsub", logit, peak)), real(0));
        f_.set(total, f_.binary("fadd", f_.get(total), weight));
        // Ties round up. A NaN may be lost here, but is in the total.
        bits.push_back(f_.add(f_.convert("bitcast", weight, "i32"), integer(0x8000, i32)));
      }
      const Operand low = f_.binary("lshr", bits[0], integer(16, i32));
      f_.store(f_.binary("or", low, f_.binary("and", bits[1], integer(0xffff0000, i32))), row_of(scores_, pair));
    });
    return f_.get(total);
  }

  /// Replaces the scores by the logits, and gives each query's largest.
  Operand compute_logits(const Operand& query_block) {
    const BodyEmitter whole = BodyEmitter(f_, by_query_, block_)
                                  .with(kernel_.coordinate(head_axis), head_)
                                  .with(by_query_.group, query_block);
    const Operand lowest = real(-std::numeric_limits<double>::infinity(), f32.times(block_));
    const Variable peak = f_.variable(lowest);
    for_each_group(
        f_, whole, 0, kernel_.extents[query_axis], block_, query_block, f_.add(query_block, 1),
        [&](BodyEmitter& group, const Operand&) {
          f_.loop(0, keys_, 1, [&](const Operand& key) {
            BodyEmitter emitter = group.with(kernel_.coordinate(key_axis), f_.add(key, first_key_));
            for (int id = 0; id < std::ssize(kernel_.body); ++id) {
              if (kernel_.body[id].kind != Instruction::Kind::score) continue;
              emitter.set(id, f_.load(peak.type, row_of(kernel_.body[id].pair == 0 ? scores_ : second_scores_, key)));
            }
            const Operand logit = emitter.value(kernel_.logit());
            f_.store(logit, row_of(scores_, key));
            f_.set(peak, f_.select(f_.compare("fcmp ogt", logit, f_.get(peak)), logit, f_.get(peak)));
          });
        });
    return shift_for(f_, attention(), f_.get(peak));
  }

  /// Replaces logits by their weights, and adds those to `total`. Several at once hide each other's latency.
  void exponentiate(const Operand& first_key, const Operand& limit, const Operand& peak, const Variable& total) {
    const Operand logits = f_.opaque(row_of(scores_, first_key));
    // Summed by itself first, a block loses less to rounding.
    const Variable subtotal = f_.variable(real(0, peak.type));
    unrolled_loop(f_, f_.sub(limit, first_key), std::nullopt, unroll, [&](const Operand& base, int offset) {
      const Operand row = row_of(row_of(logits, base), offset);
      if (attention().weighing == ir::Weighing::softmax)
        prefetch_row(attention().values, f_.add(f_.add(first_key, base), key_block + offset), value_width_);
      const Operand weight = exponential(f_, f_.binary("fsub", f_.load(peak.type, row), peak));
      f_.store(weight, row);
      f_.set(subtotal, f_.binary("fadd", f_.get(subtotal), weight));
    });
    f_.set(total, f_.binary("fadd", f_.get(total), f_.get(subtotal)));
  }

  /// This and the next leave the result in scratch memory, and give what to divide it by.
  Operand keep_statistics(const Operand& peak) {
    const Variable total = f_.variable(real(0, peak.type));
    f_.loop(0, keys_, key_block,
            [&](const Operand& first) { exponentiate(first, f_.min(f_.add(first, key_block), keys_), peak, total); });
    f_.store(peak, row_of(results_, 0));
    f_.store(f_.get(total), row_of(results_, 1));
    return real(1, peak.type);
  }

  Operand multiply_by_values(const Operand& peak) {
    const int near_stride = round_up(value_width_);
    const bool is_softmax = attention().weighing == ir::Weighing::softmax;
    const Variable total = f_.variable(real(is_softmax ? 0 : 1, peak.type));
    f_.loop(0, value_width_, 1, [&](const Operand& row) { f_.store(real(0, peak.type), row_of(results_, row)); });
    f_.loop(0, keys_, key_block, [&](const Operand& first_key) {
      const Operand limit = f_.min(f_.add(first_key, key_block), keys_);
      // Where they lie, the rows would share a few sets of the cache.
      f_.loop(first_key, limit, 1, [&](const Operand& key) {
        const Operand to = f_.opaque(f_.address(near_values_, f32, f_.mul(f_.sub(key, first_key), near_stride)));
        copy_row(attention().values, key, value_width_, to);
      });
      if (is_softmax) exponentiate(first_key, limit, peak, total);
      const auto multiply = [&](const Operand& first_column, int rows) {
        Tile tile(f_, element_, rows, query_vectors_);
        const Operand values = f_.opaque(f_.address(near_values_, f32, first_column));
        const Operand weights = f_.opaque(row_of(scores_, first_key));
        unrolled_loop(f_, f_.sub(limit, first_key), std::nullopt, unroll, [&](const Operand& base, int offset) {
          const Operand row = f_.address(values, f32, f_.mul(base, near_stride));
          tile.accumulate([&](int column) { return f_.load(f32, f_.address(row, f32, offset * near_stride + column)); },
                          [&](int column) { return vector_at(row_of(row_of(weights, base), offset), column); });
        });
        tile.add_to(row_of(results_, first_column));
      };
      const int whole = value_width_ / tile_rows_ * tile_rows_;
      f_.loop(0, whole, tile_rows_, [&](const Operand& first_column) { multiply(first_column, tile_rows_); });
      if (whole < value_width_) multiply(whole, value_width_ - whole);
    });
    return f_.get(total);
  }

  void finish(const Operand& total) {
    const Operand totals = f_.stack(Int{block_} * 4);
    const Operand square_rows = f_.stack(Int{lanes_} * lanes_ * 4);
    f_.store(inverse_of_total(f_, total), totals);
    BodyEmitter head = BodyEmitter(f_, by_column_, lanes_).with(kernel_.coordinate(head_axis), head_);
    f_.loop(0, query_count_, lanes_, [&](const Operand& first) {
      const Operand scale = f_.load(f32.times(lanes_), f_.address(totals, f32, first));
      for_each_group(
          f_, head, by_column_.group, value_width_, lanes_, 0, round_up(value_width_) / lanes_,
          [&](BodyEmitter& group, const Operand& number) {
            Operands square;
            for (int i = 0; i < lanes_; ++i) {
              const Operand row = row_of(row_of(results_, f_.mul(number, lanes_)), i);
              square.push_back(normalized(f_, attention(), f_.load(scale.type, f_.address(row, f32, first)), scale));
            }
            square = transposed(f_, square);
            for (int i = 0; i < lanes_; ++i) f_.store(square[i], f_.address(square_rows, f32, i * lanes_));
            f_.loop(0, f_.min(f_.sub(query_count_, first), lanes_), 1, [&](const Operand& row) {
              BodyEmitter element =
                  group.with(kernel_.coordinate(query_axis), f_.add(f_.add(first_query_, first), row));
              element.set(kernel_.find(Instruction::Kind::product),
                          f_.load(scale.type, f_.address(square_rows, f32, f_.mul(row, lanes_))));
              element.store();
            });
          });
    });
  }

  const Kernel& kernel_;
  const int lanes_;
  const int query_vectors_;
  const int block_;
  const int tile_rows_;
  const int value_width_;
  const DType element_;
  const int key_words_;
  const int second_words_;
  const lir::Vectorized plain_;
  const lir::Vectorized by_query_;
  const lir::Vectorized by_column_;
  Function& f_;
  Operand head_;
  Operand first_query_;
  Operand query_count_;
  Operand all_keys_;
  /// The run of them that this block sees. Rows of scores count from its start.
  Operand first_key_;
  Operand keys_;
  Operand queries_;
  Operand results_;
  Operand near_values_;
  Operand scores_;
  Operand second_scores_;
};

}  // namespace

// Where the number of queries is not known, the kernel has both schedules, and each call takes one.
Schedule schedule_attention(const Kernel& kernel, const Target& target) {
  const Attention& attention = kernel.as<Attention>();
  const Expr queries = kernel.extents[query_axis];
  const Int few = few_queries_for(target.lanes);
  const bool is_plain = attention.weighing == ir::Weighing::softmax && attention.scores.size() == 1;
  Function f(target);
  Schedule schedule;
  if (!is_plain || queries.range().low > few) {
    schedule = AttentionSchedule(f, kernel).build();
  } else if (queries.range().high <= few) {
    schedule = emit_few_queries(f, kernel);
  } else {
    const lir::Vectorized plain = lir::vectorize(kernel, std::nullopt, 1);
    const Expr is_many = sym::min(sym::max(queries - few, 0), 1);
    Schedule many;
    f.when(
        f.less(few, BodyEmitter(f, plain, 1).index(queries)), [&] { many = AttentionSchedule(f, kernel).build(); },
        [&] { schedule = emit_few_queries(f, kernel); });
    for (const auto field :
         {&Schedule::tasks, &Schedule::cycles_per_task, &Schedule::scratch_bytes, &Schedule::tasks_that_share})
      schedule.*field = is_many * many.*field + (1 - is_many) * schedule.*field;
  }
  schedule.llvm_ir = f.text();
  return schedule;
}

}  // namespace ferrule::cpu
