// Sorts and selections of 64-bit words, by bitonic networks on a buffer in the first-level cache.
//
// A task has one run. To keep k words, it sorts groups of k, and then halves their number again and again: the minima
// of one group and the reverse of the next are the least of both. A run that is much longer than k passes through a
// filter, which lets into the buffer only what beats the k-th word so far. That is soon next to nothing.
//
// A merge's task writes one tile. It finds its share of both runs by a merge-path search, and lays them out as one
// bitonic sequence. What is in order already skips the networks, as the high halves of small 64-bit keys are.
#include <algorithm>

#include "codegen/cpu/algorithms.hpp"

namespace ferrule::cpu {
namespace {

constexpr Int word_bytes = 8;
constexpr Int padding_word = INT64_MAX;
// The buffer holds this many times the words that are kept, so that a selection is not made for only a few new ones.
constexpr Int buffer_factor = 4;
constexpr Int least_capacity = 128;
// Whole vectors are stored, which may pass either end of what is wanted.
constexpr Int slack = 32;
constexpr Int cycles_per_sorted_word = 20;
constexpr Int cycles_per_merged_word = 5;

/// The counts are powers of two, and at least a vector.
class Network {
 public:
  explicit Network(Function& f) : f_(f), width_(std::max(f.target.lanes / 2, 4)) {}

  int width() const { return width_; }
  Operand at(const Operand& position) { return f_.address(f_.scratch, i64, f_.add(position, slack)); }
  Operand load(const Operand& position) { return f_.load(i64.times(width_), at(position)); }
  Operand reversed(const Operand& words) { return partners(words, words.type.lanes - 1); }

  /// Leaves the least `kept` of `count` words at the front, in order.
  void keep_least(const Operand& count, const Operand& kept) {
    f_.loop(0, count, width_, [&](const Operand& i) { f_.store(sorted(load(i)), at(i)); });
    const Variable group = f_.variable(width_);
    const Variable left = f_.variable(count);
    f_.loop_while([&] { return f_.less(f_.get(group), f_.get(left)); },
                  [&] {
                    const Operand size = f_.get(group);
                    f_.when(
                        f_.less(size, kept),
                        [&] {
                          compare_mirrored(f_.get(left), size, /*keeps_greater=*/true);
                          f_.set(group, f_.mul(size, 2));
                        },
                        [&] {
                          compare_mirrored(f_.get(left), size, /*keeps_greater=*/false);
                          f_.set(left, half(f_.get(left)));
                        });
                    sort_bitonic(f_.get(left), size);
                  });
  }

  /// Each group of `size` words is a bitonic sequence. A walk over the buffer does two stages where it can.
  void sort_bitonic(const Operand& count, const Operand& size) {
    const Variable next = f_.variable(half(size));
    f_.loop_while([&] { return f_.less(width_, f_.get(next)); },
                  [&] {
                    const Operand near = half(f_.get(next));
                    f_.loop(0, half(half(count)), width_, [&](const Operand& number) {
                      const Operand first = f_.add(number, f_.mul(f_.binary("and", number, f_.sub(0, near)), 3));
                      Operands words;
                      for (int i = 0; i < 4; ++i) words.push_back(load(f_.add(first, f_.mul(near, i))));
                      for (const auto& [a, b] : {std::pair(0, 2), {1, 3}, {0, 1}, {2, 3}}) order(words[a], words[b]);
                      for (int i = 0; i < 4; ++i) f_.store(words[i], at(f_.add(first, f_.mul(near, i))));
                    });
                    f_.set(next, half(near));
                  });
    f_.when(
        f_.less(f_.get(next), width_),
        [&] { f_.loop(0, count, width_, [&](const Operand& i) { f_.store(finished(load(i), width_), at(i)); }); },
        [&] {
          f_.loop(0, count, 2 * width_, [&](const Operand& i) {
            Operand low = load(i);
            Operand high = load(f_.add(i, width_));
            order(low, high);
            f_.store(finished(low, width_), at(i));
            f_.store(finished(high, width_), at(f_.add(i, width_)));
          });
        });
  }

  /// Whether some word is greater than the next. It stops at the first.
  Operand has_descent(const Operand& count) {
    f_.store(padding_word, at(count));
    const Variable next = f_.variable(0);
    const Variable descents = f_.variable(0);
    const auto has_none = [&] { return f_.compare("icmp eq", f_.get(descents), 0); };
    f_.loop_while([&] { return f_.binary("and", f_.less(f_.get(next), count), has_none()); },
                  [&] {
                    const Operand i = f_.get(next);
                    f_.set(descents, bits_of_lanes(f_, f_.less(load(f_.add(i, 1)), load(i))));
                    f_.set(next, f_.add(i, width_));
                  });
    return f_.compare("icmp ne", f_.get(descents), 0);
  }

 private:
  void order(Operand& a, Operand& b) {
    const Operand lesser = f_.min(a, b);
    b = f_.max(a, b);
    a = lesser;
  }
  Operand half(const Operand& x) { return f_.binary("lshr", x, 1); }
  /// The position of a pair's first word: its number, with a zero bit inserted.
  Operand lower_of(const Operand& pair, const Operand& distance) {
    return f_.add(pair, f_.binary("and", pair, f_.sub(0, distance)));
  }

  /// Turns each two sorted groups into two bitonic ones, of the lesser and of the greater words. Without the greater
  /// ones, the others close ranks.
  void compare_mirrored(const Operand& count, const Operand& size, bool keeps_greater) {
    const Operand mirror = f_.sub(f_.mul(size, 2), width_);
    f_.loop(0, half(count), width_, [&](const Operand& pair) {
      const Operand low = lower_of(pair, size);
      const Operand high = f_.binary("xor", low, mirror);
      const Operand a = load(low);
      const Operand b = reversed(load(high));
      f_.store(f_.min(a, b), at(keeps_greater ? low : pair));
      if (keeps_greater) f_.store(reversed(f_.max(a, b)), at(high));
    });
  }

  Operand partners(const Operand& words, int flipped_bits) {
    std::vector<int> lanes;
    for (int lane = 0; lane < words.type.lanes; ++lane) lanes.push_back(lane ^ flipped_bits);
    return f_.shuffle(words, words, lanes);
  }

  /// One stage within a vector. The lower lane of each pair gets the lesser word.
  Operand exchanged(const Operand& words, int flipped_bits) {
    const Operand others = partners(words, flipped_bits);
    std::vector<int> lanes;
    for (int lane = 0; lane < width_; ++lane) lanes.push_back(lane < (lane ^ flipped_bits) ? lane : width_ + lane);
    const Operand lesser = f_.min(words, others);
    return f_.shuffle(lesser, f_.max(words, others), lanes);
  }

  /// Sorts each bitonic group of `size` lanes.
  Operand finished(Operand words, int size) {
    for (int distance = size / 2; distance > 0; distance /= 2) words = exchanged(words, distance);
    return words;
  }

  Operand sorted(Operand words) {
    for (int size = 2; size <= width_; size *= 2) words = finished(exchanged(words, size - 1), size / 2);
    return words;
  }

  Function& f_;
  const int width_;
};

void copy_out(Function& f, Network& network, const Operand& count, const Operand& to) {
  f.loop(0, count, network.width(),
         [&](const Operand& i) { store_first(f, network.load(i), f.sub(count, i), f.address(to, i64, i)); });
}

class SortSchedule {
 public:
  SortSchedule(const lir::Kernel& kernel, const Target& target)
      : kernel_(kernel),
        sizes_(kernel),
        f_(target),
        network_(f_),
        lanes_(target.lanes),
        reader_(f_, kernel, position_axis(kernel), lanes_) {}

  Schedule build() {
    const Exprs tasks{kernel_.extents.front(), sizes_.runs};
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      const Operands position = reader_.split(task, tasks);
      sort_run(position[0], position[1]);
    });
    const Expr held = sym::min(sym::max(sizes_.kept * (2 * buffer_factor), least_capacity), sizes_.longest * 2);
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(tasks),
            .cycles_per_task = sizes_.longest + sym::min(held, sizes_.longest) * cycles_per_sorted_word,
            .scratch_bytes = (held + 3 * slack) * word_bytes};
  }

 private:
  Operand power_covering(const Operand& count) {
    return f_.binary("shl", 2, floor_log2(f_, f_.sub(f_.max(count, network_.width()), 1)));
  }

  void sort_run(const Operand& row, const Operand& run) {
    const Operand start = f_.mul(run, reader_.size(sizes_.run));
    const Operand length =
        f_.max(f_.min(reader_.size(sizes_.run), f_.sub(reader_.size(row_length(kernel_)), start)), 0);
    const Operand written = f_.mul(run, reader_.size(sizes_.kept));
    const Operand wanted = f_.min(f_.min(reader_.size(sizes_.kept), f_.sub(reader_.size(sizes_.length), written)),
                                  f_.max(reader_.size(sizes_.longest), 1));
    const Operand group = power_covering(wanted);
    const Operand capacity = f_.max(f_.mul(group, buffer_factor), least_capacity);
    const auto words_at = [&](const Operand& i) {
      return reader_.read_all({0}, {row, f_.add(i, start)}, f_.sub(length, i)).front();
    };

    const Operand first = f_.min(length, capacity);
    f_.loop(0, first, lanes_, [&](const Operand& i) { f_.store(words_at(i), network_.at(i)); });
    const Variable count = f_.variable(first);
    const Variable next = f_.variable(first);
    const Variable is_unsorted = f_.variable(integer(1, i1));
    f_.loop_while([&] { return f_.get(is_unsorted); },
                  [&] {
                    const Operand padded = f_.max(power_covering(f_.get(count)), group);
                    f_.loop(f_.get(count), padded, network_.width(), [&](const Operand& i) {
                      f_.store(integer(padding_word, i64.times(network_.width())), network_.at(i));
                    });
                    const bool is_long = sizes_.longest.range().high > least_capacity;
                    f_.when(is_long ? network_.has_descent(padded) : integer(1, i1),
                            [&] { network_.keep_least(padded, group); });
                    f_.set(count, wanted);
                    if (is_long && sizes_.kept != sizes_.run) filter(words_at, length, capacity, next, count);
                    f_.set(is_unsorted, f_.less(wanted, f_.get(count)));
                  });
    copy_out(f_, network_, wanted, reader_.result(f_.add(f_.mul(row, reader_.size(sizes_.length)), written)));
  }

  /// Appends the words that beat the last of the `count` sorted ones, until the run ends or the buffer is full.
  void filter(const std::function<Operand(const Operand&)>& words_at, const Operand& length, const Operand& capacity,
              const Variable& next, const Variable& count) {
    const Operand bound = f_.load(i64, network_.at(f_.sub(f_.get(count), 1)));
    const Operand spilled = f_.stack(lanes_ * word_bytes);
    f_.loop_while(
        [&] {
          return f_.binary("and", f_.less(f_.get(next), length), f_.less(f_.get(count), f_.sub(capacity, lanes_)));
        },
        [&] {
          const Operand i = f_.get(next);
          const Operand words = words_at(i);
          const Operand passing = bits_of_lanes(f_, f_.less(words, bound));
          f_.when(f_.compare("icmp ne", passing, 0), [&] {
            const Operand existing = f_.sub(f_.binary("shl", 1, f_.min(f_.sub(length, i), lanes_)), 1);
            f_.store(words, spilled);
            for_each_bit(f_, f_.binary("and", passing, existing), [&](const Operand& lane) {
              f_.store(f_.load(i64, f_.address(spilled, i64, lane)), network_.at(f_.get(count)));
              f_.set(count, f_.add(f_.get(count), 1));
            });
          });
          f_.set(next, f_.add(i, lanes_));
        });
  }

  const lir::Kernel& kernel_;
  const lir::SortSizes sizes_;
  Function f_;
  Network network_;
  const int lanes_;
  const OperandReader reader_;
};

class MergeSchedule {
 public:
  MergeSchedule(const lir::Kernel& kernel, const Target& target)
      : kernel_(kernel),
        f_(target),
        network_(f_),
        single_(f_, kernel),
        vectors_(f_, kernel, position_axis(kernel), network_.width(), OperandReader::Start::anywhere) {}

  Schedule build() {
    const Exprs tasks{kernel_.extents.front(), sym::ceil_div(row_length(kernel_), ir::sort_tile)};
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      const Operands position = single_.split(task, tasks);
      merge_tile(position[0], f_.mul(position[1], ir::sort_tile));
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(tasks),
            .cycles_per_task = ir::sort_tile * cycles_per_merged_word,
            .scratch_bytes = (ir::sort_tile + 2 * slack) * word_bytes};
  }

 private:
  enum Input : std::uint8_t { words, level };
  struct Share {
    Operand start;
    Operand count;
  };
  struct Pair {
    Operand row;
    Operand start;
    Operand middle;
    Operand end;
  };

  /// Where the first run has got to once the merge has written everything before `position`.
  Operand search(const Pair& runs, const Operand& position) {
    const Operand both = f_.add(position, runs.middle);
    const Variable low = f_.variable(f_.max(runs.start, f_.sub(both, runs.end)));
    const Variable high = f_.variable(f_.min(position, runs.middle));
    f_.loop_while([&] { return f_.less(f_.get(low), f_.get(high)); },
                  [&] {
                    const Operand probe = f_.binary("lshr", f_.add(f_.get(low), f_.get(high)), 1);
                    const Operand other = single_.read(words, {runs.row, f_.sub(f_.sub(both, probe), 1)});
                    const Operand is_past = f_.less(other, single_.read(words, {runs.row, probe}));
                    f_.set(low, f_.select(is_past, f_.get(low), f_.add(probe, 1)));
                    f_.set(high, f_.select(is_past, probe, f_.get(high)));
                  });
    return f_.get(low);
  }

  void merge_tile(const Operand& row, const Operand& first) {
    const int width = network_.width();
    const Operand length = single_.size(row_length(kernel_));
    const Operand run = f_.binary("shl", ir::sort_tile, f_.binary("and", single_.read(level, {row, 0}), 31));
    const Operand start = f_.binary("and", first, f_.mul(run, -2));
    const Pair runs{row, start, f_.min(f_.add(start, run), length), f_.min(f_.add(start, f_.mul(run, 2)), length)};
    const Operand count = f_.min(f_.sub(length, first), ir::sort_tile);
    const Operand left = search(runs, first);
    const Operand right = f_.sub(f_.add(first, runs.middle), left);
    const Operand from_left = f_.max(f_.min(f_.sub(search(runs, f_.add(first, count)), left), count), 0);
    const Operand from_right = f_.sub(count, from_left);

    const Operand to = single_.result(f_.add(f_.mul(row, length), first));
    f_.when(
        f_.less(0, f_.min(from_left, from_right)),
        [&] {
          merge_shares(row, {left, from_left}, {right, from_right});
          copy_out(f_, network_, count, to);
        },
        [&] {
          const Operand from = f_.select(f_.less(0, from_left), left, right);
          f_.loop(0, count, width, [&](const Operand& i) {
            const Operand remaining = f_.sub(count, i);
            store_first(f_, vectors_.read_all({words}, {row, f_.add(from, i)}, remaining).front(), remaining,
                        f_.address(to, i64, i));
          });
        });
  }

  void merge_shares(const Operand& row, const Share& left, const Share& right) {
    const int width = network_.width();
    // The second run's share is reversed at the far end, and any gap holds the largest word.
    f_.loop(0, right.count, width, [&](const Operand& i) {
      const Operand read = vectors_.read_all({words}, {row, f_.add(right.start, i)}, f_.sub(right.count, i)).front();
      f_.store(network_.reversed(read), network_.at(f_.sub(ir::sort_tile - width, i)));
    });
    f_.loop(left.count, f_.sub(ir::sort_tile, right.count), 1,
            [&](const Operand& i) { f_.store(padding_word, network_.at(i)); });
    f_.loop(0, left.count, width, [&](const Operand& i) {
      const Operand remaining = f_.sub(left.count, i);
      const Operand read = vectors_.read_all({words}, {row, f_.add(left.start, i)}, remaining).front();
      f_.store(f_.select(first_lanes(f_, remaining, width), read, network_.load(i)), network_.at(i));
    });
    network_.sort_bitonic(ir::sort_tile, ir::sort_tile);
  }

  const lir::Kernel& kernel_;
  Function f_;
  Network network_;
  const OperandReader single_;
  const OperandReader vectors_;
};

}  // namespace

Schedule schedule_sort_runs(const lir::Kernel& kernel, const Target& target) {
  return SortSchedule(kernel, target).build();
}

Schedule schedule_merge_runs(const lir::Kernel& kernel, const Target& target) {
  return MergeSchedule(kernel, target).build();
}

}  // namespace ferrule::cpu
