// A product of a few rows, as in decoding, which is bound by reading the weights.
//
// A workgroup has 16 columns, and 32 threads share the depth of each. It first computes its rows into shared memory, so
// any light kernel before it can be its prologue. Beside quantized weights it rounds them to 8 bits, with a scale for
// each slab, and multiplies by integer dot products.
#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/vulkan/schedules.hpp"
#include "codegen/vulkan/slabs.hpp"

namespace ferrule::vulkan {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

// Beyond this, tiles win.
constexpr Int max_rows = 4;
constexpr Int most_rows_worth_trying = 16;
constexpr int ways = 32;
constexpr int teams = max_threads / ways;
constexpr int columns_per_thread = 2;
constexpr int workgroup_columns = teams * columns_per_thread;
// The rest of shared memory serves the reductions.
constexpr int most_row_words = 5120;

// A slab of a row in shared memory. As floats it is padded, to spread neighbouring slabs over the banks. Rounded, it
// is its codes, their scale, and the sum of each half.
constexpr int float_slab_words = slab_size + 4;
constexpr int rounded_slab_words = 12;
constexpr int scale_word = slab_size / 4;
constexpr int first_sum_word = scale_word + 1;

/// Of a workgroup. Rows that each have their own expert have their own workgroups too.
Int rows_together(const Kernel& kernel) {
  return kernel.as<Product>().has_experts ? 1 : std::clamp<Int>(kernel.extents[row_axis].range().high, 1, max_rows);
}

class Matvec {
 public:
  Matvec(const Kernel& kernel, const Settings& settings)
      : kernel_(kernel),
        product_(kernel.as<Product>()),
        depth_(kernel.extents[depth_axis]),
        rows_(static_cast<int>(rows_together(kernel))),
        rounds_(product_.rounds_rows && !product_.blocks->format.has_float_codes),
        lanes_(depth_.divisor() % 8 == 0 ? 8 : 4),
        unit_(product_.blocks ? slab_size : lanes_),
        slab_words_(rounds_ ? rounded_slab_words : float_slab_words),
        chunk_(static_cast<int>(std::bit_floor<unsigned>(most_row_words / rows_ / slab_words_)) * slab_size),
        shader_(kernel, settings, max_threads),
        scalar_(lir::vectorize(kernel, std::nullopt, 1)),
        prologue_(lir::vectorize(prologue_of(kernel), depth_axis, lanes_)),
        row_words_(static_cast<int>(sym::ceil_div(sym::min(depth_, chunk_), slab_size).range().high) * slab_words_),
        staged_(shader_.allocate_shared(rows_ * row_words_, Cell::vector)),
        // A panel of quantized weights has its columns side by side, and other weights run along the depth.
        sharing_{ways, product_.blocks ? teams : 1},
        way_(shader_.thread / sharing_.abreast % ways),
        team_(product_.blocks ? shader_.thread % teams : shader_.thread / ways) {}

  Schedule build() {
    const Exprs grid{kernel_.extents[batch_axis], sym::ceil_div(kernel_.extents[column_axis], workgroup_columns),
                     sym::ceil_div(kernel_.extents[row_axis], rows_)};
    Body place = Body(shader_, scalar_).at_offset(shader_.workgroup, grid, 0);
    batch_ = place.narrow_index(sym::coordinate(0, grid[0]));
    first_column_ = place.narrow_index(sym::coordinate(1, grid[1])) * workgroup_columns + team_;
    first_row_ = place.narrow_index(sym::coordinate(2, grid[2])) * rows_;

    // The first weights, and what the epilogue loads, are on their way during the prologue.
    for (int column = 0; column < columns_per_thread; ++column) {
      columns_.push_back(at(scalar_, 1, 0, column));
      for (const int check : product_.rhs.dependencies()) columns_.back().value(check);
    }
    fetch_round(convert(way_ * unit_, DType::i32));
    Body epilogue = at(scalar_, 1, way_ / columns_per_thread, way_ % columns_per_thread);
    epilogue.load_ahead();

    std::vector<Body> rows;
    for (int row = 0; row < rows_; ++row) rows.push_back(reduced_row(row));
    const Variables totals = variables(rows_ * columns_per_thread, shader_.number(0, DType::f32));
    const Value depth = size(depth_);
    const auto add_chunk = [&](const Value& first, const Value& count) {
      for (int row = 0; row < rows_; ++row) stage(rows[row], staged_.after(row * row_words_), first, count);
      shader_.barrier();
      for (std::size_t i = 0; const Value& sum : multiply(first, count)) {
        totals[i].set(totals[i].get() + sum);
        ++i;
      }
    };
    if (depth_.range().high <= chunk_) {
      add_chunk(shader_.number(0, DType::i32), depth);
    } else {
      shader_.loop(0, depth, chunk_, [&](const Value& first) {
        add_chunk(first, min(depth - first, chunk_));
        shader_.barrier();
      });
    }
    finish(epilogue, across_row(values_of(totals), sharing_, sum_of));

    const Int weight_bits = product_.blocks ? product_.blocks->format.bits + 1 : bits_of(product_.element);
    const Int cycles_for_8_terms = workgroup_columns * weight_bits / loaded_bytes_per_cycle + rows_ * (rounds_ ? 1 : 4);
    return shader_.finish({.name = "matvec",
                           .workgroups = sym::product(grid),
                           .estimate = {.steps = sym::ceil_div(depth_, 1024),
                                        .step_work = 128 * cycles_for_8_terms,
                                        .step_latency = memory_latency_cycles,
                                        .other_work = 200,
                                        .other_latency = 2 * memory_latency_cycles}});
  }

 private:
  Value size(Expr e) { return Body(shader_, scalar_).narrow_index(e); }

  /// Rows and columns past the last repeat it.
  Body at(const lir::Vectorized& body, int lanes, const Value& row, const Value& column) {
    return Body(shader_, body, lanes)
        .with(kernel_.coordinate(batch_axis), batch_)
        .with(kernel_.coordinate(row_axis), min(first_row_ + row, size(kernel_.extents[row_axis] - 1)))
        .with(kernel_.coordinate(column_axis), column_of(column));
  }
  Value column_of(const Value& number) {
    const Value offset = number.shader ? number * teams : number.number.integer * teams;
    return min(first_column_ + offset, size(kernel_.extents[column_axis] - 1));
  }

  /// The prologue of a row, once the whole workgroup has done its reductions.
  Body reduced_row(int number) {
    Body row = at(prologue_, lanes_, number, 0);
    for (const std::vector<int>& reductions : lir::phases_of(prologue_.kernel).reductions) {
      for (const int id : reductions) {
        const lir::Instruction& reduction = prologue_.kernel.body[id];
        const Variable total(literal(shader_, identity_of(reduction.op, reduction.dtype), reduction.dtype));
        shader_.loop(shader_.thread, size(prologue_.kernel.extents[depth_axis]), max_threads, [&](const Value& at) {
          Body group = row.with(prologue_.group, at);
          for (int lane = 0; lane < lanes_; ++lane)
            total.set(group.with_term(reduction, reduction.operands.front(), total.get(), lane));
        });
        row.set(id, {across_row(total.get(), {max_threads}, combining_by(reduction.op, reduction.dtype))});
      }
    }
    return row;
  }

  /// Where a term of the chunk lies among a row's floats.
  static Value float_word_of(const Value& term) { return term / slab_size * float_slab_words + term % slab_size; }

  void stage(const Body& row, const Shared& memory, const Value& first, const Value& count) {
    // Spare threads repeat the last terms, since they must take part in the shuffles.
    shader_.loop(0, count, max_threads * lanes_, [&](const Value& start) {
      const Value wanted = start + shader_.thread * lanes_;
      const Value term = convert(min(wanted, count - lanes_), DType::u32);
      Values values = row.with(prologue_.group, (convert(first, DType::u32) + term) / lanes_)
                          .values(static_cast<int>(prologue_.kernel.body.size()) - 1);
      if (rounds_) return stage_rounded(values, memory, term, wanted < count);
      shader_.when(wanted < count, [&] { memory.store(float_word_of(term), pack(values, DType::f32)); });
    });
  }

  void stage_rounded(const Values& values, const Shared& memory, const Value& term, const Value& exists) {
    const int threads_in_slab = slab_size / lanes_;
    const Combine larger = combining_by(Scalar::max, DType::f32);
    Value largest = shader_.number(0, DType::f32);
    for (const Value& value : values) largest = larger(largest, glsl(spirv::Glsl::FAbs, value));
    const Value scale = across_row(largest, {threads_in_slab}, larger) * (1.0 / 127);
    const Value inverse = select(scale > 0, 1 / scale, 0);
    Values codes;
    Value sum = shader_.number(0, DType::i32);
    for (const Value& value : values) {
      codes.push_back(convert(glsl(spirv::Glsl::RoundEven, value * inverse), DType::i32));
      sum = sum + codes.back();
    }
    sum = across_row(sum, {threads_in_slab / 2}, sum_of);
    const Value slab = term / slab_size * rounded_slab_words;
    shader_.when(exists, [&] {
      memory.store(slab + term % slab_size / 4, pack(codes, DType::i8));
      shader_.when(term % slab_size == 0, [&] { memory.store(slab + scale_word, scale); });
      shader_.when(term % (slab_size / 2) == 0, [&] {
        memory.store(slab + first_sum_word + term % slab_size / (slab_size / 2), convert(sum, DType::f32) * scale);
      });
    });
  }

  /// So many units of each column are in flight.
  int units_ahead() const {
    int ahead = product_.blocks ? 2 : 4;
    while (ahead > 1 && std::gcd<Int>(depth_.divisor(), chunk_) % (ahead * ways * unit_) != 0) ahead /= 2;
    return ahead;
  }

  void fetch_round(const Value& first) {
    shader_.when(first < size(depth_), [&] {
      for (int i = 0; i < units_ahead() * columns_per_thread; ++i) {
        const int column = i % columns_per_thread;
        const Values words = fetch(columns_[column], column, first + i / columns_per_thread * ways * unit_);
        if (i == std::ssize(held_)) held_.push_back(variables(std::ssize(words), words.front()));
        set_all(held_[i], words);
      }
    });
  }

  /// This thread's part of a chunk's sums, for each row and then each column.
  Values multiply(const Value& first, const Value& count) {
    const int round_terms = units_ahead() * ways * unit_;
    const Variables sums = variables(rows_ * columns_per_thread, shader_.number(0, DType::f32));
    shader_.loop(way_ * unit_, count, round_terms, [&](const Value& start) {
      std::vector<Values> fetched;
      for (const Variables& words : held_) fetched.push_back(values_of(words));
      if (depth_.range().high > round_terms) fetch_round(first + start + round_terms);
      for (int i = 0; const Values& words : fetched) {
        add_unit(words, start + i / columns_per_thread * ways * unit_, std::span(sums).subspan(i % columns_per_thread));
        ++i;
      }
    });
    return values_of(sums);
  }

  Values fetch(Body column, int number, const Value& term) {
    if (product_.blocks) {
      return fetch_slab(shader_, *product_.blocks, column.address(product_.rhs), *depth_.constant(), column_of(number),
                        convert(term, DType::u32) / slab_size, 1);
    }
    const Expr along = kernel_.coordinate(depth_axis);
    // An operand is only known to be contiguous within each piece of 16 bytes.
    const int piece = 16 / bytes_of(kernel_.buffers[product_.rhs.buffer]);
    Values words;
    for (int first = 0; first < unit_; first += piece)
      words =
          joined(std::move(words), shader_.load(column.with(along, term + first).address(product_.rhs, 0, along), 16));
    return words;
  }

  /// `sums` starts at the first row's sum for this column.
  void add_unit(const Values& words, const Value& term, std::span<const Variable> sums) {
    std::optional<Slab> slab;
    if (product_.blocks) slab.emplace(product_.blocks->format, words);
    Values weights;
    if (!rounds_) weights = slab ? slab->weights() : unpack(words, kernel_.buffers[product_.rhs.buffer], unit_);
    for (int row = 0; row < rows_; ++row) {
      const Variable& sum = sums[row * columns_per_thread];
      const Shared memory = staged_.after(row * row_words_);
      if (rounds_) sum.set(with_rounded_slab(sum.get(), *slab, memory, term / slab_size * rounded_slab_words));
      const Values terms = memory.load_words(float_word_of(term), static_cast<int>(weights.size()));
      for (std::size_t k = 0; k < weights.size(); ++k)
        sum.set(multiply_add(weights[k], bitcast(terms[k], DType::f32), sum.get()));
    }
  }

  Value with_rounded_slab(Value total, const Slab& slab, const Shared& memory, const Value& start) {
    const Values words = memory.load_words(start, rounded_slab_words);
    const auto factor = [&](int word) { return bitcast(words[word], DType::f32); };
    const int quads = slab_size / 4 / slab.groups();
    for (int group = 0; group < slab.groups(); ++group) {
      Value dot = shader_.number(0, DType::i32);
      for (int quad = group * quads; quad < (group + 1) * quads; ++quad)
        dot = dot + dot_of_bytes(words[quad], slab.quad(quad));
      const Value row_sum =
          slab.groups() == 1 ? factor(first_sum_word) + factor(first_sum_word + 1) : factor(first_sum_word + group);
      total = multiply_add(dot * factor(scale_word), slab.scale(group), multiply_add(row_sum, slab.base(group), total));
    }
    return total;
  }

  /// Every thread of a team has all its sums, and the first few each finish one.
  void finish(Body epilogue, const Values& sums) {
    Value own = sums.front();
    for (std::size_t i = 1; i < sums.size(); ++i) own = select(way_ == i, sums[i], own);
    const Value row = way_ / columns_per_thread;
    const Value column = way_ % columns_per_thread;
    const Value exists = (row < rows_) & (first_row_ + row < size(kernel_.extents[row_axis])) &
                         (first_column_ + column * teams < size(kernel_.extents[column_axis]));
    shader_.when(exists, [&] {
      epilogue.set(kernel_.find(lir::Instruction::Kind::product), {own});
      epilogue.store_all({0});
    });
  }

  const Kernel& kernel_;
  const Product& product_;
  const Expr depth_;
  const int rows_;
  const bool rounds_;
  const int lanes_;
  const int unit_;  ///< The weights that a thread loads at once.
  const int slab_words_;
  const int chunk_;  ///< The terms that shared memory holds.
  KernelShader shader_;
  const lir::Vectorized scalar_;
  const lir::Vectorized prologue_;
  const int row_words_;
  const Shared staged_;
  const RowThreads sharing_;
  const Value way_;
  const Value team_;
  Value batch_;
  Value first_row_;
  Value first_column_;
  std::vector<Body> columns_;
  std::vector<Variables> held_;  ///< The weights on their way.
};

}  // namespace

bool suits_matvec(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  if (kernel.axes() != depth_axis + 1 || product.runs || product.lhs_depth_is_outer || product.rhs_depth_is_outer)
    return false;
  const Expr depth = kernel.extents[depth_axis];
  const bool is_float32 = product.element == DType::f32 || is_half(product.element);
  return is_float32 && depth != 0 && depth.divisor() % 4 == 0 &&
         (product.has_experts || kernel.extents[row_axis].range().low <= most_rows_worth_trying);
}

bool is_only_matvec(const Kernel& kernel) {
  const auto& product = kernel.as<Product>();
  const bool has_few_rows = product.has_experts || kernel.extents[row_axis].range().high <= max_rows;
  return product.prologue || (has_few_rows && suits_matvec(kernel));
}

Schedule schedule_matvec(const Kernel& kernel, const Settings& settings) { return Matvec(kernel, settings).build(); }

}  // namespace ferrule::vulkan
