// Batched Fourier transforms: mixed-radix Cooley-Tukey with decimation in frequency, with one row in each lane.
//
// A task's rows are transposed into scratch memory, where each point is two vectors. The passes then shuffle nothing,
// and a twiddle factor is one number for all lanes. They work in place and depth first, so that most of them stay in
// the first-level cache. That leaves the bins in digit-reversed order, which costs nothing to undo as they are written.
//
// Memory would stand idle during the arithmetic. So the passes prefetch the result's lines, and the writing of the
// result prefetches the next task's signal.
#include <bit>

#include "codegen/butterflies.hpp"
#include "codegen/cpu/algorithms.hpp"

namespace ferrule::cpu {
namespace {

using ir::FftLayout;
using lir::FftShape;

constexpr Int cache_line = 64;
constexpr Int squares_at_once = 8;
constexpr Int cycles_per_point = 40;

struct Complex {
  Operand re;
  Operand im;
};

class FftSchedule {
 public:
  FftSchedule(const lir::Kernel& kernel, const Target& target)
      : kernel_(kernel),
        algorithm_(kernel.as<lir::Algorithm>()),
        shape_(kernel),
        dtype_(kernel.buffers[kernel.only_store().access.buffer]),
        lanes_(target.lanes * f32.bytes() / static_cast<int>(size_of(dtype_))),
        type_(register_type(dtype_).times(lanes_)),
        f_(target),
        single_(f_, kernel),
        vectors_(f_, kernel, shape_.reads_across ? int{FftShape::row_axis} : position_axis(kernel), lanes_),
        square_(f_.stack(Int{lanes_} * type_.bytes())) {}

  Schedule build() {
    const Expr rows = kernel_.extents[FftShape::row_axis];
    const Int task_rows = algorithm_.layout == FftLayout::power ? ir::summed_rows : lanes_;
    const Exprs tasks{kernel_.extents[FftShape::group_axis], sym::ceil_div(rows, task_rows)};
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      const Operands position = single_.split(task, tasks);
      scale_ = times(single_.read(FftShape::scale, {0, 0, 0}), number(shape_.is_packed ? 0.5 : 1));
      const Operand start = f_.mul(position[1], task_rows);
      const Operand end = f_.min(f_.add(start, task_rows), single_.size(rows));
      f_.loop(start, end, lanes_, [&](const Operand& first) {
        const Tile tile{position[0], first, f_.min(f_.sub(end, first), lanes_)};
        load(tile);
        plan_result_prefetches(tile);
        transform();
        plan_signal_prefetches(single_.split(f_.add(task, 1), tasks), task_rows);
        switch (algorithm_.layout) {
          case FftLayout::rows: return store_rows(tile);
          case FftLayout::columns: return store_columns(tile);
          case FftLayout::power: return add_power(tile, task, f_.less(start, first));
        }
      });
    });
    return {.llvm_ir = f_.text(),
            .tasks = sym::product(tasks),
            .cycles_per_task = shape_.points * cycles_per_point * (task_rows / lanes_),
            .scratch_bytes = sym::round_up(shape_.length, lanes_) * parts() * type_.bytes()};
  }

 private:
  struct Tile {
    Operand group;
    Operand first_row;
    Operand rows;
  };

  /// Each step prefetches a few neighbouring lines, and moves on.
  struct Prefetches {
    Variable next;
    Operand stride;
    Int lines;
  };

  void plan_result_prefetches(const Tile& tile) {
    prefetches_.reset();
    const auto bins = shape_.bins.constant();
    Int butterflies = 0;
    for (const Int radix : shape_.radices) butterflies += *shape_.points.constant() / radix;
    if (algorithm_.layout != FftLayout::rows || !bins || butterflies == 0) return;
    const Int stride = *bins * 2 * type_.bytes() / butterflies;
    prefetches_ = {f_.variable(single_.result(f_.mul(first_row_of(tile), *bins * 2))), stride,
                   (stride + cache_line - 1) / cache_line};
  }

  void plan_signal_prefetches(const Operands& task, Int task_rows) {
    prefetches_.reset();
    const Operand row = f_.mul(task[1], task_rows);
    const auto start = single_.source({task[0], row, 0});
    if (!start || !shape_.points.constant()) return;
    const Operand end = *single_.source(shape_.reads_across ? Operands{task[0], row, single_.size(shape_.length)}
                                                            : Operands{task[0], f_.add(row, lanes_), 0});
    const Operand bytes = f_.sub(f_.convert("ptrtoint", end, "i64"), f_.convert("ptrtoint", *start, "i64"));
    prefetches_ = {f_.variable(*start), f_.binary("sdiv", bytes, single_.size(shape_.bins)),
                   (2 * type_.bytes() + cache_line - 1) / cache_line};
  }

  void prefetch_step() {
    if (!prefetches_) return;
    const Operand next = f_.get(prefetches_->next);
    for (Int line = 0; line < prefetches_->lines; ++line) f_.prefetch(f_.address(next, i8, line * cache_line));
    f_.set(prefetches_->next, f_.address(next, i8, prefetches_->stride));
  }

  /// Among the rows of all groups.
  Operand first_row_of(const Tile& tile) {
    return f_.add(f_.mul(tile.group, single_.size(kernel_.extents[FftShape::row_axis])), tile.first_row);
  }

  /// The vectors in scratch memory for each element of the signal.
  int parts() const { return shape_.is_packed ? 1 : 2; }
  Operand slot(const Operand& number) { return f_.address(f_.scratch, type_, f_.mul(number, lanes_)); }
  Operand in_square(const Operand& row) { return f_.address(square_, type_, f_.mul(row, lanes_)); }
  Complex point(const Operand& i) {
    const Operand at = slot(f_.mul(i, 2));
    return {f_.load(type_, at), f_.load(type_, f_.address(at, type_, lanes_))};
  }
  void set_point(const Operand& i, const Complex& x) {
    const Operand at = slot(f_.mul(i, 2));
    f_.store(x.re, at);
    f_.store(x.im, f_.address(at, type_, lanes_));
  }

  Operand number(double value) const { return real(value, type_); }
  Operand plus(const Operand& a, const Operand& b) { return f_.binary("fadd", a, b); }
  Operand minus(const Operand& a, const Operand& b) { return f_.binary("fsub", a, b); }
  Operand times(const Operand& a, const Operand& b) { return f_.binary("fmul", a, b); }
  /// The inverse transform is the conjugate of the transform of the conjugate.
  Operand oriented(const Operand& im) { return algorithm_.is_inverse ? f_.unary("fneg", im) : im; }
  /// By a power of exp(-2 pi i / length).
  Complex rotated(const Complex& x, const Operand& turns) {
    const Operands root = single_.read_all({FftShape::cosine, FftShape::sine}, {0, 0, turns});
    const Operand cosine = f_.splat(root[0], lanes_);
    const Operand sine = f_.splat(root[1], lanes_);
    return {f_.fma(x.re, cosine, f_.unary("fneg", times(x.im, sine))), f_.fma(x.im, cosine, times(x.re, sine))};
  }

  /// Stores a vector of the signal for the element at `to`.
  void load_parts(const Operands& position, const std::optional<Operand>& count, const Operand& to) {
    if (shape_.is_packed) return f_.store(vectors_.read_all({FftShape::re}, position, count).front(), slot(to));
    if (shape_.is_real) return set_point(to, {vectors_.read_all({FftShape::re}, position, count).front(), number(0)});
    const Operands both = vectors_.read_all({FftShape::re, FftShape::im}, position, count);
    set_point(to, {both[0], oriented(both[1])});
  }

  void load(const Tile& tile) {
    if (!shape_.reads_across) return load_along(tile);
    f_.loop(0, single_.size(shape_.length), 1,
            [&](const Operand& i) { load_parts({tile.group, tile.first_row, i}, tile.rows, i); });
  }

  /// A stretch of each row is read into its place in a few squares. Those are transposed where they are, while they are
  /// in the first-level cache.
  void load_along(const Tile& tile) {
    const Operand length = single_.size(shape_.length);
    const Int stretch = squares_at_once * lanes_ / parts();
    f_.loop(0, length, stretch,
            [&](const Operand& start) { load_squares(tile, start, f_.min(f_.add(start, stretch), length)); });
  }

  void load_squares(const Tile& tile, const Operand& start, const Operand& end) {
    const bool has_tail = shape_.length.divisor() % lanes_ != 0;
    f_.loop(0, tile.rows, 1, [&](const Operand& row) {
      f_.loop(start, end, lanes_, [&](const Operand& i) {
        load_parts({tile.group, f_.add(tile.first_row, row), i},
                   has_tail ? std::optional(f_.sub(end, i)) : std::nullopt, f_.add(i, row));
      });
    });
    f_.loop(start, end, lanes_, [&](const Operand& first) {
      f_.loop(0, parts(), 1, [&](const Operand& part) {
        const Operand square = slot(f_.add(f_.mul(first, parts()), part));
        const auto at = [&](const Operand& row) { return f_.address(square, type_, f_.mul(row, parts() * lanes_)); };
        f_.loop(tile.rows, lanes_, 1, [&](const Operand& row) { f_.store(number(0), at(row)); });
        transpose(at);
      });
    });
  }

  void transpose(const std::function<Operand(const Operand&)>& row_at) {
    Operands addresses;
    Operands rows;
    for (int row = 0; row < lanes_; ++row) rows.push_back(f_.load(type_, addresses.emplace_back(row_at(row))));
    rows = transposed(f_, rows);
    for (int row = 0; row < lanes_; ++row) f_.store(rows[row], addresses[row]);
  }

  std::vector<Complex> butterfly(Operands values) {
    using Kind = codegen::Butterfly::Step::Kind;
    const codegen::Butterfly program = codegen::butterfly_of(std::ssize(values) / 2);
    for (const auto& [kind, a, b, factor] : program.steps) {
      switch (kind) {
        case Kind::add: values.push_back(plus(values[a], values[b])); break;
        case Kind::subtract: values.push_back(minus(values[a], values[b])); break;
        case Kind::scale: values.push_back(times(values[a], number(factor))); break;
        case Kind::add_scaled: values.push_back(f_.fma(values[a], number(factor), values[b])); break;
      }
    }
    std::vector<Complex> results;
    for (const auto& [re, im] : program.results) results.push_back({values[re], values[im]});
    return results;
  }

  /// Splits the transform of `radix * part` points from `first` on into `radix` shorter ones. `turns` is what the
  /// table's index grows by from one butterfly to the next, or nothing in a last pass.
  void split(const Operand& first, Int radix, const Operand& part, const std::optional<Operand>& turns) {
    f_.loop(0, part, 1, [&](const Operand& i) {
      const auto place = [&](Int number) { return f_.add(f_.add(first, i), f_.mul(part, number)); };
      prefetch_step();
      Operands values;
      for (Int number = 0; number < radix; ++number) {
        const Complex x = point(place(number));
        values.insert(values.end(), {x.re, x.im});
      }
      std::vector<Complex> results = butterfly(values);
      for (Int bin = 1; bin < radix && turns; ++bin)
        results[bin] = rotated(results[bin], f_.mul(f_.mul(i, *turns), bin));
      // With the middle two exchanged, a pass of radix 4 orders its results as two of radix 2 would.
      if (!shape_.points.constant() && radix == 4) std::swap(results[1], results[2]);
      for (Int bin = 0; bin < radix; ++bin) set_point(place(bin), results[bin]);
    });
  }

  void transform(const Operand& first, Int points, std::size_t pass) {
    if (points == 1) return;
    const Int radix = shape_.radices[pass];
    const Int part = points / radix;
    if (part == 1) return split(first, radix, part, std::nullopt);
    split(first, radix, part, *shape_.length.constant() / points);
    f_.loop(first, f_.add(first, points), part, [&](const Operand& next) { transform(next, part, pass + 1); });
  }

  Operand symbolic_bits() { return floor_log2(f_, f_.max(single_.size(shape_.points), 1)); }

  void transform() {
    if (const auto fixed = shape_.points.constant()) return transform(0, *fixed, 0);
    const Operand bits = symbolic_bits();
    const Operand points = f_.binary("shl", 1, bits);
    const Operand odd = f_.binary("and", bits, 1);
    f_.when(f_.less(0, odd), [&] { split(0, 2, f_.binary("lshr", points, 1), 1); });
    f_.loop(odd, bits, 2, [&](const Operand& done) {
      const Operand span = f_.binary("lshr", points, done);
      f_.loop(0, points, span,
              [&](const Operand& first) { split(first, 4, f_.binary("lshr", span, 2), f_.binary("shl", 1, done)); });
    });
  }

  /// The passes' result for `bin`, modulo the number of points.
  Complex transformed(Operand bin) {
    if (!shape_.points.constant()) {
      const Operand reversed = f_.binary("lshr", f_.intrinsic("bitreverse", {bin}), 1);
      return point(f_.binary("lshr", reversed, f_.sub(63, symbolic_bits())));
    }
    Operand place = 0;
    for (Int part = *shape_.points.constant(); const Int radix : shape_.radices) {
      part /= radix;
      place = f_.add(f_.mul(f_.binary("urem", bin, radix), part), place);
      bin = f_.binary("udiv", bin, radix);
    }
    return point(place);
  }

  Complex spectrum_at(const Operand& bin) {
    prefetch_step();
    const Complex z = transformed(bin);
    if (!shape_.is_packed) return {times(z.re, scale_), times(z.im, oriented(scale_))};
    // Z = E + i O, where E and O are the transforms of the even and the odd elements, and are symmetric.
    const bool may_wrap = shape_.bins.range().high > *shape_.length.constant();
    const Operand turns = may_wrap ? f_.binary("urem", bin, *shape_.length.constant()) : bin;
    const Complex mirrored = transformed(f_.sub(*shape_.length.constant(), turns));
    const Complex odd = rotated({plus(z.im, mirrored.im), minus(mirrored.re, z.re)}, turns);
    return {times(plus(plus(z.re, mirrored.re), odd.re), scale_),
            times(plus(minus(z.im, mirrored.im), odd.im), oriented(scale_))};
  }

  /// Whole squares are unrolled, and go from registers to memory.
  void store_rows(const Tile& tile) {
    const int square_bins = lanes_ / 2;
    const Operand bins = single_.size(shape_.bins);
    const Operand start = single_.result(f_.mul(f_.mul(first_row_of(tile), bins), 2));
    const auto place = [&](const Operand& row, const Operand& bin) {
      return f_.address(f_.address(start, type_, f_.mul(bin, 2)), type_, f_.mul(f_.mul(row, bins), 2));
    };
    const Operand whole = f_.select(f_.less(tile.rows, lanes_), 0, f_.binary("sdiv", bins, square_bins));
    f_.loop(0, whole, 1, [&](const Operand& square) {
      // A shift tells LLVM that the low bits are clear, so that the bins share their digit reversal.
      const Operand first = f_.binary("shl", square, std::countr_zero(static_cast<unsigned>(square_bins)));
      Operands vectors;
      for (int i = 0; i < square_bins; ++i) {
        const Complex x = spectrum_at(f_.add(first, i));
        vectors.insert(vectors.end(), {x.re, x.im});
      }
      for (int row = 0; const Operand& each : transposed(f_, vectors)) f_.store(each, place(row++, first));
    });
    f_.loop(f_.mul(whole, square_bins), bins, square_bins, [&](const Operand& first) {
      const Operand count = f_.min(f_.sub(bins, first), square_bins);
      f_.loop(0, count, 1, [&](const Operand& i) {
        const Complex x = spectrum_at(f_.add(first, i));
        f_.store(x.re, in_square(f_.mul(i, 2)));
        f_.store(x.im, in_square(f_.add(f_.mul(i, 2), 1)));
      });
      transpose([&](const Operand& row) { return in_square(row); });
      f_.loop(0, tile.rows, 1, [&](const Operand& row) {
        store_first(f_, f_.load(type_, in_square(row)), f_.mul(count, 2), place(row, first));
      });
    });
  }

  void store_columns(const Tile& tile) {
    const Operand bins = single_.size(shape_.bins);
    std::vector<int> interleaved;
    for (int lane = 0; lane < 2 * lanes_; ++lane) interleaved.push_back(lane / 2 + lane % 2 * lanes_);
    f_.loop(0, bins, 1, [&](const Operand& bin) {
      const Complex x = spectrum_at(bin);
      const Operand line =
          f_.mul(f_.add(f_.mul(tile.group, bins), bin), single_.size(kernel_.extents[FftShape::row_axis]));
      store_first(f_, f_.shuffle(x.re, x.im, interleaved), f_.mul(tile.rows, 2),
                  single_.result(f_.mul(f_.add(line, tile.first_row), 2)));
    });
  }

  void add_power(const Tile& tile, const Operand& task, const Operand& has_started) {
    const Operand bins = single_.size(shape_.bins);
    f_.loop(0, bins, 1, [&](const Operand& bin) {
      const Complex x = spectrum_at(bin);
      const Operand powers =
          f_.select(first_lanes(f_, tile.rows, lanes_), f_.fma(x.re, x.re, times(x.im, x.im)), number(0));
      const Operand to = single_.result(f_.add(f_.mul(task, bins), bin));
      const Operand earlier = f_.select(has_started, f_.load(type_.times(1), to), real(0, type_.times(1)));
      f_.store(plus(earlier, across_lanes(f_, Scalar::add, dtype_, powers)), to);
    });
  }

  const lir::Kernel& kernel_;
  const lir::Algorithm algorithm_;
  const FftShape shape_;
  const DType dtype_;
  const int lanes_;
  const Type type_;
  Function f_;
  const OperandReader single_;
  const OperandReader vectors_;
  const Operand square_;
  Operand scale_;  ///< With the half that unpacking needs.
  std::optional<Prefetches> prefetches_;
};

}  // namespace

Schedule schedule_fft(const lir::Kernel& kernel, const Target& target) { return FftSchedule(kernel, target).build(); }

}  // namespace ferrule::cpu
