// Sorts of 64-bit words: bitonic networks in shared memory, and merges of the runs that those leave.
#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "codegen/vulkan/algorithm.hpp"

namespace ferrule::vulkan {
namespace {

class Tile {
 public:
  Tile(Shader& shader, Int words)
      : shader_(shader), size_(words), memory_(shader.allocate_shared(2 * static_cast<int>(words))) {}

  Value at(const Value& place) const { return memory_.load(place * 2, DType::i64); }
  void set(const Value& place, const Value& word) const { memory_.store(place * 2, word); }
  /// The workgroup's threads share out the places from `first` to `end`.
  void for_each(const Value& first, const Value& end, const std::function<void(const Value&)>& visit) const {
    shader_.loop(shader_.thread + first, end, shader_.threads, visit);
  }

  /// Sorts each aligned segment of `width` words, which is a power of two.
  void sort(const Value& width) const {
    shader_.barrier();
    const Variable size(shader_.number(2, DType::u32));
    shader_.loop_while([&] { return size.get() <= width; },
                       [&] {
                         const Variable distance(size.get() / 2);
                         shader_.loop_while([&] { return distance.get() > 0; },
                                            [&] {
                                              exchange(size.get(), distance.get());
                                              distance.set(distance.get() / 2);
                                            });
                         size.set(size.get() * 2);
                       });
  }

 private:
  // The first round of a merge pairs each word with its mirror image, so that every comparison has one direction.
  void exchange(const Value& size, const Value& distance) const {
    for_each(0, size_ / 2, [&](const Value& pair) {
      const Value low = pair * 2 - (pair & (distance - 1));
      const Value high = low ^ select(distance * 2 == size, size - 1, distance);
      const Value a = at(low);
      const Value b = at(high);
      set(low, min(a, b));
      set(high, max(a, b));
    });
    shader_.barrier();
  }

  Shader& shader_;
  const Int size_;
  const Shared memory_;
};

/// One run of a row, as `sort_runs` has it.
struct Run {
  Run(AlgorithmShader& owner, const lir::SortSizes& sizes, const Value& number)
      : shader(owner),
        row(floor_quotient(number, shader.size(sizes.runs), true)),
        in_row(number - row * shader.size(sizes.runs)),
        first(in_row * shader.size(sizes.run)),
        length(min(shader.size(sizes.run), shader.row_length() - first)),
        first_kept(in_row * shader.size(sizes.kept)),
        kept(min(shader.size(sizes.kept), shader.size(sizes.length) - first_kept)),
        result(row * shader.size(sizes.length) + first_kept) {}

  /// INT64_MAX past its end, and unless `exists`.
  Value word(const Value& place, const Value& exists) const {
    const Variable found(shader.constant({.integer = INT64_MAX}, DType::i64));
    shader.when(both(exists, place < length), [&] { found.set(shader.operand(0, {row, first + place})); });
    return found.get();
  }

  AlgorithmShader& shader;
  const Value row, in_row, first, length, first_kept, kept, result;
};

/// Each run fits in the tile, and several short ones share it.
Schedule sort_whole_runs(const lir::Kernel& kernel, const Settings& settings, const lir::SortSizes& sizes) {
  constexpr Int least_tile = 2 * max_threads;
  const auto size = static_cast<Int>(std::bit_ceil<std::uint64_t>(std::max(sizes.longest.range().high, least_tile)));
  const Expr segment = ir::doubled_until(2, sizes.longest, size);
  const Expr runs = kernel.extents.front() * sizes.runs;
  AlgorithmShader shader(kernel, settings);
  const Tile tile(shader, size);
  const Value width = convert(shader.size(segment), DType::u32);
  const auto for_each_word = [&](const std::function<void(const Value&, const Run&, const Value&)>& visit) {
    tile.for_each(0, size, [&](const Value& place) {
      const Value number = convert(shader.workgroup, DType::i64) * (size / width) + place / width;
      visit(place, Run(shader, sizes, number), number < shader.size(runs));
    });
  };
  for_each_word([&](const Value& place, const Run& run, const Value& exists) {
    tile.set(place, run.word(place & (width - 1), exists));
  });
  tile.sort(width);
  for_each_word([&](const Value& place, const Run& run, const Value& exists) {
    shader.loop(convert(place & (width - 1), DType::i64), select(exists, run.kept, 0), width, [&](const Value& rank) {
      shader.set_result(run.result + rank, {select(rank < width, tile.at(place), INT64_MAX)});
    });
  });
  return shader.finish({.name = "sort", .workgroups = sym::ceil_div(runs * segment, size)});
}

/// The tile gathers the words below a threshold. Whenever it is half full it is sorted, and the last word that is still
/// wanted becomes the threshold.
Schedule select_from_runs(const lir::Kernel& kernel, const Settings& settings, const lir::SortSizes& sizes) {
  constexpr Int half = row_limits.most_kept;
  if (sizes.kept.range().high > half)
    fail("through Vulkan, sort_runs keeps at most {} words of a run longer than {}", half, ir::sort_tile);
  AlgorithmShader shader(kernel, settings);
  const Tile tile(shader, 2 * half);
  const Shared counter = shader.allocate_shared(1);
  const Run run(shader, sizes, convert(shader.workgroup, DType::i64));
  const Value kept = convert(max(shader.size(sizes.kept), 1), DType::u32);
  const Value nothing = shader.constant({.integer = INT64_MAX}, DType::i64);
  const Variable threshold(nothing);
  const Variable count(shader.number(0, DType::u32));
  shader.loop(0, max(run.length, 1), half, [&](const Value& first) {
    shader.when(shader.thread == 0, [&] { counter.store(0, count.get()); });
    shader.barrier();
    tile.for_each(0, half, [&](const Value& place) {
      const Value word = run.word(first + place, 1);
      shader.when(word < threshold.get(),
                  [&] { tile.set(counter.update_atomically(spirv::Op::AtomicIAdd, 0, 1), word); });
    });
    shader.barrier();
    count.set(counter.load(0));
    shader.when((count.get() > half) | (first + half >= run.length), [&] {
      tile.for_each(count.get(), 2 * half, [&](const Value& place) { tile.set(place, nothing); });
      tile.sort(2 * half);
      count.set(kept);
      threshold.set(tile.at(kept - 1));
    });
    shader.barrier();
  });
  tile.for_each(0, run.kept, [&](const Value& rank) { shader.set_result(run.result + rank, {tile.at(rank)}); });
  return shader.finish({.name = "select", .workgroups = kernel.extents.front() * sizes.runs});
}

}  // namespace

Schedule schedule_sort_runs(const lir::Kernel& kernel, const Settings& settings) {
  const lir::SortSizes sizes(kernel);
  return (sizes.longest.range().high > ir::sort_tile ? select_from_runs : sort_whole_runs)(kernel, settings, sizes);
}

// A word's place in the merged run is its own, plus the number of words before it in the other run.
Schedule schedule_merge_runs(const lir::Kernel& kernel, const Settings& settings) {
  const Expr words = kernel.extents.front() * row_length(kernel);
  AlgorithmShader shader(kernel, settings);
  const Value length = shader.row_length();
  const Value number = convert(shader.workgroup, DType::i64) * shader.threads + shader.thread;
  shader.when(number < shader.size(words), [&] {
    const Value row = floor_quotient(number, length, true);
    const Value place = number - row * length;
    const Value word = shader.operand(0, {row, place});
    const Value run = shader.number(ir::sort_tile, DType::i64) << min(max(shader.operand(1, {row, place}), 0), 31);
    const Value is_second = (place & run) != 0;
    const Value other = (place & -run) ^ run;
    const Variable low(other);
    const Variable high(min(other + run, length));
    shader.loop_while([&] { return low.get() < high.get(); },
                      [&] {
                        const Value middle = (low.get() + high.get()) >> 1;
                        const Value probe = shader.operand(0, {row, middle});
                        const Value goes_before = (probe < word) | (is_second & (probe == word));
                        low.set(select(goes_before, middle + 1, low.get()));
                        high.set(select(goes_before, high.get(), middle));
                      });
    shader.set_result(row * length + (place & ~run) + (low.get() - other), {word});
  });
  return shader.finish({.name = "merge", .workgroups = sym::ceil_div(words, shader.threads)});
}

}  // namespace ferrule::vulkan
