// Batched Fourier transforms: mixed-radix Cooley-Tukey with decimation in frequency, on a tile of rows in shared
// memory. The passes work in place, which leaves the bins in digit-reversed order. That is undone as they are written.
#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "codegen/butterflies.hpp"
#include "codegen/vulkan/algorithm.hpp"

namespace ferrule::vulkan {
namespace {

using lir::FftShape;

constexpr Int usual_tile_points = 1024;
constexpr Int least_symbolic_points = 16;

struct Point {
  Value re, im;

  Point operator*(const Point& w) const {
    return {multiply_add(re, w.re, -(im * w.im)), multiply_add(im, w.re, re * w.im)};
  }
};

std::vector<Point> butterfly(const std::vector<Point>& points) {
  using Kind = codegen::Butterfly::Step::Kind;
  const codegen::Butterfly program = codegen::butterfly_of(std::ssize(points));
  Values x;
  for (const auto& [re, im] : points) x.insert(x.end(), {re, im});
  for (const auto& [kind, a, b, factor] : program.steps) {
    switch (kind) {
      case Kind::add: x.push_back(x[a] + x[b]); break;
      case Kind::subtract: x.push_back(x[a] - x[b]); break;
      case Kind::scale: x.push_back(x[a] * factor); break;
      case Kind::add_scaled: x.push_back(multiply_add(x[a], factor, x[b])); break;
    }
  }
  std::vector<Point> results;
  for (const auto& [re, im] : program.results) results.push_back({x[re], x[im]});
  return results;
}

/// The rows that one tile holds.
Expr rows_in_tile(Expr length) {
  constexpr Int most = row_limits.most_fft_points;
  if (length.range().high > most) fail("through Vulkan, one fft kernel takes at most {} points", most);
  if (!length.constant()) return sym::floor_div(most, ir::doubled_until(least_symbolic_points, length, most));
  return static_cast<Int>(std::bit_floor<std::uint64_t>(std::max<Int>(usual_tile_points / *length.constant(), 1)));
}

class Fft {
 public:
  Fft(const lir::Kernel& kernel, const Settings& settings)
      : kernel_(kernel),
        shape_(kernel),
        algorithm_(kernel.as<lir::Algorithm>()),
        type_(kernel.buffers[kernel.only_store().access.buffer]),
        tile_rows_(rows_in_tile(shape_.length)),
        shader_(kernel, settings),
        tile_(shader_.allocate_shared(
            static_cast<int>((tile_rows_ * shape_.length).constant().value_or(row_limits.most_fft_points)) * 2 *
            words_in(type_))),
        length_(narrow(shape_.length)),
        bins_(narrow(shape_.bins)) {}

  Schedule build() {
    const Expr rows = kernel_.extents[FftShape::row_axis];
    const Expr own_rows = algorithm_.layout == ir::FftLayout::power ? ir::summed_rows : tile_rows_;
    const Expr in_group = sym::ceil_div(rows, own_rows);
    const Value group = shader_.workgroup / narrow(in_group);
    const Value start = shader_.workgroup % narrow(in_group) * shader_.size(own_rows);
    const Value end = min(start + shader_.size(own_rows), shader_.size(rows));
    shader_.loop(start, end, shader_.size(tile_rows_), [&](const Value& first) {
      const Value count = convert(min(end - first, shader_.size(tile_rows_)), DType::u32);
      load(group, first, count);
      transform(count);
      if (algorithm_.layout == ir::FftLayout::power) {
        add_power(count, first != start);
      } else {
        store(group, first, count);
      }
      shader_.barrier();
    });
    return shader_.finish({.name = "fft", .workgroups = kernel_.extents[FftShape::group_axis] * in_group});
  }

 private:
  using Visit = std::function<void(const Value& row, const Value& place)>;

  Value narrow(Expr size) { return convert(shader_.size(size), DType::u32); }
  Value word_of(const Value& row, const Value& place) const { return (row * length_ + place) * (2 * words_in(type_)); }
  Point at(const Value& row, const Value& place) const {
    const Value word = word_of(row, place);
    return {tile_.load(word, type_), tile_.after(words_in(type_)).load(word, type_)};
  }
  void set(const Value& row, const Value& place, const Point& x) const {
    tile_.store(word_of(row, place), pack({x.re, x.im}, type_));
  }
  /// The inverse transform is the conjugate of the transform of the conjugate.
  Point oriented(const Point& x) const { return {x.re, algorithm_.is_inverse ? -x.im : x.im}; }

  /// Neighbouring threads take neighbouring places of a row, or with `is_across` neighbouring rows.
  void for_each(const Value& rows, const Value& places, bool is_across, const Visit& visit) {
    shader_.loop(shader_.thread, rows * places, shader_.threads, [&](const Value& number) {
      if (is_across) return visit(number % rows, number / rows);
      visit(number / places, number % places);
    });
  }

  void load(const Value& group, const Value& first, const Value& rows) {
    for_each(rows, length_, shape_.reads_across, [&](const Value& row, const Value& place) {
      const Values position{group, first + row, place};
      const Value re = shader_.operand(FftShape::re, position);
      set(row, place,
          oriented({re, shape_.is_real ? shader_.number(0, type_) : shader_.operand(FftShape::im, position)}));
    });
    shader_.barrier();
  }

  /// Splits each transform of `span` points into `radix` shorter ones.
  void split(const Value& rows, const Value& span, Int radix, bool is_last) {
    const Value part = span / radix;
    for_each(rows, length_ / radix, false, [&](const Value& row, const Value& number) {
      const Value i = number % part;
      const Value first = (number - i) * radix + i;
      std::vector<Point> x;
      for (Int j = 0; j < radix; ++j) x.push_back(at(row, first + part * j));
      x = butterfly(x);
      for (Int j = 0; j < radix; ++j) {
        if (j > 0 && !is_last) {
          const Values turns{0, 0, i * j * (length_ / span)};
          x[j] = x[j] * Point{shader_.operand(FftShape::cosine, turns), shader_.operand(FftShape::sine, turns)};
        }
        set(row, first + part * j, x[j]);
      }
    });
    shader_.barrier();
  }

  Ints radices() const { return ir::radices_of(*shape_.length.constant()).value(); }

  void transform(const Value& rows) {
    if (!shape_.length.constant()) {
      const Variable span(length_);
      return shader_.loop_while([&] { return span.get() > 1; },
                                [&] {
                                  split(rows, span.get(), 2, false);
                                  span.set(span.get() / 2);
                                });
    }
    for (Int span = *shape_.length.constant(); const Int radix : radices()) {
      split(rows, narrow(span), radix, span == radix);
      span /= radix;
    }
  }

  /// Where the passes have left a bin, modulo the length.
  Value place_of(Value bin) {
    if (!shape_.length.constant()) {
      const Value reversed = shader_.emit(spirv::Op::BitReverse, DType::u32, {bin.id});
      return reversed >> 1 >> (31 - glsl(spirv::Glsl::FindILsb, length_));
    }
    Value place = shader_.number(0, DType::u32);
    for (const Int radix : radices()) {
      place = place * radix + bin % radix;
      bin = bin / radix;
    }
    return place;
  }

  Point spectrum_at(const Value& row, const Value& bin) {
    const Value scale = shader_.operand(FftShape::scale, {0, 0, 0});
    const Point z = at(row, place_of(bin));
    return oriented({z.re * scale, z.im * scale});
  }

  void store(const Value& group, const Value& first, const Value& rows) {
    const bool is_across = algorithm_.layout == ir::FftLayout::columns;
    const Value all_rows = shader_.size(kernel_.extents[FftShape::row_axis]);
    for_each(rows, bins_, is_across, [&](const Value& row, const Value& bin) {
      const Value place = is_across ? all_rows * bin + first + row : (first + row) * bins_ + bin;
      const Point x = spectrum_at(row, bin);
      shader_.set_result((all_rows * bins_ * group + place) * 2, {x.re, x.im});
    });
  }

  void add_power(const Value& rows, const Value& has_started) {
    shader_.loop(shader_.thread, bins_, shader_.threads, [&](const Value& bin) {
      const Value place = convert(shader_.workgroup, DType::i64) * bins_ + bin;
      const Variable sum(select(has_started, shader_.result(place), 0));
      shader_.loop(0, rows, 1, [&](const Value& row) {
        const Point x = spectrum_at(row, bin);
        sum.set(sum.get() + multiply_add(x.re, x.re, x.im * x.im));
      });
      shader_.set_result(place, {sum.get()});
    });
  }

  const lir::Kernel& kernel_;
  const FftShape shape_;
  const lir::Algorithm& algorithm_;
  const DType type_;
  const Expr tile_rows_;
  AlgorithmShader shader_;
  const Shared tile_;
  const Value length_;
  const Value bins_;
};

}  // namespace

Schedule schedule_fft(const lir::Kernel& kernel, const Settings& settings) { return Fft(kernel, settings).build(); }

}  // namespace ferrule::vulkan
