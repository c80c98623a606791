// Products with block-quantized weights, which are decoded in registers.
//
// Lanes run along a panel's columns. A slab of 32 weights for each column is unpacked once, and then meets every row of
// a block of rows, whose sums stay in the first-level cache. So one loop serves a single row, which is bound by memory,
// and many, which are bound by multiplications.
//
// The rows are first copied to scratch memory, slab by slab. Where the weights allow it, they become bytes there, with
// a scale for each block. Mins and zero points then need only the sum of each group of a row.
#include <algorithm>
#include <bit>
#include <numeric>

#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {
namespace {

using lir::Kernel, lir::Product;
using enum Product::Axis;

constexpr Type i16{"i16"};
// A block of rows stays in the second-level cache.
constexpr Int cached_bytes = 256 << 10;
constexpr Int min_rows = 16;
constexpr Int max_rows = 64;
// Each claim of tasks copies its rows again, so there are few.
constexpr Int claims_per_thread = 4;
// With few rows, memory is the limit.
constexpr Int few_rows = 4;
// Prefetches run a whole record and this many bytes ahead. A record's scales lie at its end and are read first, so a
// shorter lead would leave every record waiting for memory.
constexpr int prefetch_margin = 1024;

/// Most cores have more misses in flight if they read in several places. Zen 5 is a fifth slower that way.
int distant_panels(const Target& target) { return target.processor.name == "znver5" ? 1 : 4; }

class BlockSchedule {
 public:
  BlockSchedule(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        product_(kernel.as<Product>()),
        layout_(*product_.blocks),
        format_(layout_.format),
        lanes_(layout_.width),
        depth_(*kernel.extents[depth_axis].constant()),
        rounds_(product_.rounds_rows && target.is_x86() && !format_.has_float_codes && !format_.has_float_sub_scales),
        is_signed_(rounds_ && !target.has_byte_dot && format_.largest_code() > INT8_MAX),
        row_slab_bytes_(slab_size * (rounds_ ? 1 : 4)),
        factors_(1 + format_.groups()),
        rows_together_(product_.has_experts && !product_.runs ? 1 : kernel.extents[row_axis].range().high),
        streams_(rows_together_ <= few_rows ? distant_panels(target) : 1),
        body_(lir::vectorize(kernel, column_axis, lanes_)),
        f_(target) {}

  Schedule build() {
    const Expr rows = kernel_.extents[row_axis];
    const Expr panels = body_.kernel.extents[column_axis];
    const Expr across = sym::ceil_div(panels, streams_);
    const Int row_bytes = depth_ / slab_size * row_slab_bytes_;
    const Int most_rows =
        std::min(std::clamp(cached_bytes / row_bytes, min_rows, max_rows), std::max<Int>(rows_together_, 1));
    const Expr blocks = product_.has_experts ? product_.expert_tiles(rows, most_rows) : sym::ceil_div(rows, most_rows);
    const Operand all_totals = f_.stack(streams_ * most_rows * lanes_ * 4);
    sums_ = f_.stack(most_rows * lanes_ * 4);
    row_factors_ = f_.address(f_.scratch, i8, most_rows * row_bytes);

    const Variable copied_block = f_.variable(-1);
    const auto run_task = [&](BodyEmitter& emitter, const Operands& position, const Operand& first) {
      const auto at_row = [&](const BodyEmitter& outside, const Operand& row) {
        return outside.with(kernel_.coordinate(row_axis), f_.add(first, row));
      };
      const auto each_panel = [&](const std::function<void(const Operand& panel)>& body) {
        f_.loop(0, streams_, 1, [&](const Operand& stream) {
          const Operand panel = f_.add(f_.mul(stream, emitter.index(across)), position[1]);
          totals_ = f_.address(all_totals, f32, f_.mul(stream, most_rows * lanes_));
          f_.when(f_.less(panel, emitter.index(panels)), [&] { body(panel); });
        });
      };
      const Operand weights = at_row(emitter, 0).address(body_.kernel.as<Product>().rhs);
      const auto start_of = [&](const Operand& panel) {
        return f_.address(weights, i8, f_.mul(panel, layout_.panel_bytes(depth_)));
      };
      f_.when(f_.compare("icmp ne", f_.get(copied_block), position[0]), [&] {
        // No earlier task has prefetched these panels. They arrive while the rows are copied.
        each_panel([&](const Operand& panel) {
          f_.loop(0, prefetch_distance(), 64,
                  [&](const Operand& at) { f_.prefetch(f_.address(start_of(panel), i8, at)); });
        });
        each_row(
            [&](const Operand& row) { copy_row(at_row(emitter, row).address(body_.kernel.as<Product>().lhs), row); });
      });
      f_.set(copied_block, position[0]);

      each_panel([&](const Operand&) {
        each_row([&](const Operand& row) {
          f_.store(real(0, f32.times(lanes_)), of_row(totals_, row));
          f_.store(integer(0, i32.times(lanes_)), of_row(sums_, row));
        });
      });
      f_.loop(0, depth_ / format_.size, 1, [&](const Operand& block) {
        each_panel([&](const Operand& panel) {
          multiply_block(f_.address(start_of(panel), i8, f_.mul(block, layout_.record_bytes())), block);
        });
      });
      each_panel([&](const Operand& panel) {
        for_each_group(f_, emitter, body_.group, kernel_.extents[column_axis], lanes_, panel, f_.add(panel, 1),
                       [&](BodyEmitter& group, const Operand&) {
                         each_row([&](const Operand& row) {
                           BodyEmitter element = at_row(group, row);
                           element.set(kernel_.find(lir::Instruction::Kind::product),
                                       f_.load(f32.times(lanes_), of_row(totals_, row)));
                           element.store();
                         });
                       });
      });
    };
    f_.loop(f_.begin, f_.end, 1, [&](const Operand& task) {
      BodyEmitter emitter = BodyEmitter(f_, body_, lanes_).with(kernel_.coordinate(depth_axis), 0);
      const Operands position = split_task(f_, emitter, task, {blocks, across});
      if (product_.has_experts) {
        const Run own = expert_rows(f_, emitter, body_.kernel.as<Product>(), position[0], most_rows);
        count_ = own.count;
        return f_.when(f_.less(0, count_), [&] { run_task(emitter, position, own.first); });
      }
      const auto first_row_of = [&](const Operand& block) {
        return f_.binary("udiv", f_.mul(block, emitter.index(rows)), emitter.index(blocks));
      };
      const Operand first = first_row_of(position[0]);
      count_ = blocks == 1 ? emitter.index(rows) : f_.sub(first_row_of(f_.add(position[0], 1)), first);
      run_task(emitter, position, first);
    });
    const Expr share = sym::ceil_div(blocks * across, thread_count(kernel_) * claims_per_thread);
    return {.llvm_ir = f_.text(),
            .tasks = blocks * across,
            .cycles_per_task = (sym::min(rows, most_rows) + 3) * (streams_ * depth_ / (rounds_ ? 5 : 2)),
            .scratch_bytes = most_rows * (row_bytes + depth_ / format_.size * factors_ * 4),
            .tasks_that_share = sym::min(share, across)};
  }

 private:
  int prefetch_distance() const { return layout_.record_bytes() + prefetch_margin; }
  void each_row(const std::function<void(const Operand&)>& body) { f_.loop(0, count_, 1, body); }
  Operand of_row(const Operand& vectors, const Operand& row) { return f_.address(vectors, f32, f_.mul(row, lanes_)); }
  /// Slabs are numbered along the whole depth.
  Operand row_slab(const Operand& slab, const Operand& row) {
    return f_.address(f_.scratch, i8, f_.mul(f_.add(f_.mul(slab, count_), row), row_slab_bytes_));
  }
  /// A block of a row has its scale, and then the sum of each group.
  Operand row_factor(const Operand& block, const Operand& row, const Operand& which) {
    return f_.address(row_factors_, f32, f_.add(f_.mul(f_.add(f_.mul(block, count_), row), factors_), which));
  }
  Operand slab_in(const Operand& block, const Operand& slab) {
    return f_.add(f_.mul(block, format_.size / slab_size), slab);
  }

  void copy_row(const Operand& start, const Operand& row) {
    const DType stored = product_.element;
    const auto load = [&](const Operand& slab) {
      const Type type = memory_type(stored);
      return from_memory(f_, f_.load(type.times(slab_size), f_.address(start, type, f_.mul(slab, slab_size))), stored);
    };
    if (!rounds_)
      return f_.loop(0, depth_ / slab_size, 1, [&](const Operand& slab) { f_.store(load(slab), row_slab(slab, row)); });
    f_.loop(0, depth_ / format_.size, 1, [&](const Operand& block) {
      // Compared as integers, a NaN is the largest, and so reaches the result.
      Operand peaks = integer(0, i32);
      for (int slab = 0; slab < format_.size / slab_size; ++slab) {
        peaks = f_.max(peaks, f_.convert("bitcast", f_.intrinsic("fabs", {load(slab_in(block, slab))}), "i32"));
      }
      const Operand peak = f_.convert("bitcast", across_lanes(f_, Scalar::max, DType::i32, peaks), "float");
      const Operand scale = f_.binary("fdiv", peak, real(127));
      const Operand inverse =
          f_.select(f_.compare("fcmp ogt", peak, real(1e-36)), f_.binary("fdiv", real(127), peak), real(0));
      f_.store(scale, row_factor(block, row, 0));
      Operands sums(format_.groups(), integer(0, i32));
      for (int slab = 0; slab < format_.size / slab_size; ++slab) {
        const Operand rounded = f_.intrinsic("rint", {f_.binary("fmul", load(slab_in(block, slab)), inverse)});
        const Operand codes = f_.unary("freeze", f_.convert("fptosi", rounded, "i32"));
        f_.store(f_.convert("trunc", codes, "i8"), row_slab(slab_in(block, slab), row));
        for (int first = 0; first < slab_size; first += 16) {
          std::vector<int> half(16);
          std::iota(half.begin(), half.end(), first);
          Operand& sum = sums[(slab * slab_size + first) / format_.group];
          sum = f_.add(sum, f_.shuffle(codes, codes, half));
        }
      }
      for (int group = 0; group < format_.groups(); ++group) {
        const Operand sum = f_.convert("sitofp", across_lanes(f_, Scalar::add, DType::i32, sums[group]), "float");
        f_.store(f_.binary("fmul", sum, scale), row_factor(block, row, 1 + group));
      }
    });
  }

  Operand as_bytes(const Operand& words) { return f_.reinterpret(words, i8.times(lanes_ * 4)); }
  Operand as_words(const Operand& bytes) { return f_.reinterpret(bytes, i32.times(lanes_)); }
  Operand every_byte(int value) { return integer(value * Int{0x01010101}, i32); }
  /// An x86 instruction, whose AVX-512 form has a name of its own.
  Operand x86(const char* avx2, const char* avx512, Type result, const Operands& operands) {
    return f_.call(lanes_ == 16 ? fmt::format("llvm.x86.avx512.{}.512", avx512) : fmt::format("llvm.x86.avx2.{}", avx2),
                   result, operands);
  }

  /// Four codes of each column, a byte each.
  Operand quad(const Operand& slab, int number) {
    const auto field = [&](int plane, int bits, int to_bit) {
      const Operand word =
          f_.load(i32.times(lanes_), f_.address(slab, i8, plane + number % bits * layout_.word_stride()));
      const int shift = number / bits * bits - to_bit;
      return f_.binary("and", f_.binary(shift < 0 ? "shl" : "lshr", word, integer(std::abs(shift), i32)),
                       every_byte(((1 << bits) - 1) << to_bit));
    };
    Operand codes = field(0, format_.low_bits(), 0);
    if (format_.high_bits() > 0)
      codes = f_.binary("or", codes, field(layout_.high_plane(), format_.high_bits(), format_.low_bits()));
    if (!format_.table) return codes;
    std::vector<std::string> entries;
    for (int i = 0; i < lanes_ * 4; ++i) entries.push_back(integer(format_.table[i % table_size], i8).typed());
    const Operand table(i8.times(lanes_ * 4), fmt::format("<{}>", fmt::join(entries, ", ")));
    return as_words(f_.target.is_x86() ? x86("pshuf.b", "pshuf.b", table.type, {table, as_bytes(codes)})
                                       : f_.call("llvm.aarch64.neon.tbl1.v16i8", table.type, {table, as_bytes(codes)}));
  }

  Operand floats_at(const Operand& record, int offset) {
    return from_memory(f_, f_.load(memory_type(format_.scale_type).times(lanes_), f_.address(record, i8, offset)),
                       format_.scale_type);
  }
  Operand bytes_at(const Operand& record, int offset, const Operand& group) {
    return f_.convert("sext", f_.load(i8.times(lanes_), f_.address(record, i8, f_.add(f_.mul(group, lanes_), offset))),
                      "i32");
  }
  /// Of the f8e4m3 in the lowest byte of each lane. Its bits are those of an f16 that is 256 times smaller.
  Operand widened_float8(const Operand& lanes) {
    const Operand extended = f_.convert("sext", f_.convert("trunc", lanes, "i8"), "i16");
    const Operand bits = f_.binary("and", f_.binary("shl", extended, integer(7, i16)), integer(0xbf80, i16));
    return f_.binary("fmul", from_memory(f_, f_.convert("bitcast", bits, "half"), DType::f16), real(256));
  }
  Operand as_float(const Operand& lanes, bool is_float8) {
    return is_float8 ? widened_float8(lanes) : f_.convert("sitofp", lanes, "float");
  }
  Operand group_in(const Operand& slab, int quad_number) {
    return format_.has_sub_scales() ? f_.add(f_.mul(slab, slab_size / format_.group), quad_number * 4 / format_.group)
                                    : 0;
  }
  Operand factor(const Operand& record, int offset, int sub_offset, const Operand& group) {
    const Operand whole = floats_at(record, offset);
    return format_.has_sub_scales()
               ? f_.binary("fmul", whole, as_float(bytes_at(record, sub_offset, group), format_.has_float_sub_scales))
               : whole;
  }
  Operand scale_of(const Operand& record, const Operand& group) {
    return factor(record, layout_.scales(), layout_.sub_scales(), group);
  }
  /// The weight whose code is 0.
  Operand base_of(const Operand& record, const Operand& group) {
    if (format_.has_min) return f_.unary("fneg", factor(record, layout_.mins(), layout_.sub_mins(), group));
    return f_.binary("fmul", scale_of(record, group), real(-format_.zero));
  }

  void add_to_total(const Operand& row, const Operand& term) {
    f_.store(f_.binary("fadd", f_.load(term.type, of_row(totals_, row)), term), of_row(totals_, row));
  }

  void multiply_block(const Operand& record, const Operand& block) {
    const int slabs = format_.size / slab_size;
    const int share = (layout_.record_bytes() + slabs - 1) / slabs;
    f_.loop(0, slabs, 1, [&](const Operand& slab) {
      for (int line = 0; line < share; line += 64)
        f_.prefetch(f_.address(record, i8, f_.add(f_.mul(slab, share), prefetch_distance() + line)));
      const Operand codes = f_.address(record, i8, f_.mul(slab, layout_.slab_bytes()));
      if (rounds_) {
        multiply_bytes(record, codes, block, slab);
      } else {
        multiply_floats(record, codes, block, slab);
      }
    });
    if (!rounds_ || slabs == 1) return;
    const auto finish = block_finisher(record, block);
    each_row([&](const Operand& row) {
      finish(row, f_.load(i32.times(lanes_), of_row(sums_, row)));
      f_.store(integer(0, i32.times(lanes_)), of_row(sums_, row));
    });
  }

  /// Eight weights at a time leave registers for the rest.
  void multiply_floats(const Operand& record, const Operand& codes, const Operand& block, const Operand& slab) {
    for (int first = 0; first < slab_size; first += 8) {
      const Operand scale = scale_of(record, group_in(slab, first / 4));
      const Operand base = base_of(record, group_in(slab, first / 4));
      Operands weights;
      for (int k = first; k < first + 8; ++k) {
        const Operand code =
            f_.binary("and", f_.binary("lshr", quad(codes, k / 4), integer(k % 4 * 8, i32)), integer(255, i32));
        weights.push_back(f_.fma(as_float(code, format_.has_float_codes), scale, base));
      }
      each_row([&](const Operand& row) {
        const Operand x = row_slab(slab_in(block, slab), row);
        const auto element = [&](int k) { return f_.load(f32, f_.address(x, f32, first + k)); };
        Operand sum = f_.binary("fmul", weights[0], element(0));
        for (int k = 1; k < 8; ++k) sum = f_.fma(weights[k], element(k), sum);
        add_to_total(row, sum);
      });
    }
  }

  /// Gives the function that adds a row's integer sum over a block to its total.
  std::function<void(const Operand&, const Operand&)> block_finisher(const Operand& record, const Operand& block) {
    const Operand scale = floats_at(record, layout_.scales());
    Operands bases;
    for (int group = 0; group < format_.groups() && (format_.has_min || !is_signed_); ++group)
      bases.push_back(base_of(record, group));
    return [=, this](const Operand& row, const Operand& sum) {
      Operand term = f_.binary("fmul", f_.convert("sitofp", sum, "float"),
                               f_.binary("fmul", scale, f_.load(f32, row_factor(block, row, 0))));
      for (int group = 0; group < std::ssize(bases); ++group) {
        const Operand group_sum = f_.load(f32, row_factor(block, row, 1 + group));
        // Signed codes have left 128 of their weight behind.
        const Operand base = is_signed_ ? f_.fma(scale, real(128), bases[group]) : bases[group];
        term = f_.fma(base, group_sum, term);
      }
      add_to_total(row, term);
    };
  }

  /// The sum of some quads' products, times a sub-scale. Without VNNI, products are summed in 16 bits while they fit.
  Operand dot(std::span<const Operand> quads, const Operand& x, const Operand& sub_scale) {
    const auto row_quad = [&](std::size_t i) {
      return f_.splat(f_.load(i32, f_.address(x, i32, static_cast<Int>(i))), lanes_);
    };
    Operand sum = integer(0, i32.times(lanes_));
    if (f_.target.has_byte_dot) {
      for (std::size_t i = 0; i < quads.size(); ++i)
        sum = f_.call(fmt::format("llvm.x86.avx512.vpdpbusd.{}", lanes_ * 32), sum.type, {sum, quads[i], row_quad(i)});
      return f_.mul(sum, sub_scale);
    }
    const std::size_t chain =
        is_signed_ ? 1 : std::bit_floor<unsigned>(INT16_MAX / (2 * INT8_MAX * format_.largest_code()));
    const Type halves = i16.times(lanes_ * 2);
    Operand pairs;
    for (std::size_t i = 0; i < quads.size(); ++i) {
      Operands factors{as_bytes(quads[i]), as_bytes(row_quad(i))};
      // Whole bytes would overflow a pair's sum, so their signs move to the row.
      if (is_signed_) {
        factors[1] = f_.call("llvm.x86.avx2.psign.b", factors[1].type, {factors[1], factors[0]});
        factors[0] = f_.call("llvm.abs.v32i8", factors[0].type, {factors[0], integer(0, i1)});
      }
      const Operand products = f_.call("llvm.x86.avx2.pmadd.ub.sw", halves, factors);
      pairs = i % chain == 0 ? products : f_.add(pairs, products);
      if ((i + 1) % chain == 0 || i + 1 == quads.size())
        sum = f_.add(sum, f_.call("llvm.x86.avx2.pmadd.wd", sum.type, {pairs, sub_scale}));
    }
    return sum;
  }

  void multiply_bytes(const Operand& record, const Operand& codes, const Operand& block, const Operand& slab) {
    Operands quads;
    for (int i = 0; i < 8; ++i) quads.push_back(f_.binary("xor", quad(codes, i), every_byte(is_signed_ ? 128 : 0)));
    const int run = std::min(format_.group, slab_size) / 4;
    Operands sub_scales;
    for (int first = 0; first < 8; first += run) {
      Operand each = format_.has_sub_scales() ? bytes_at(record, layout_.sub_scales(), group_in(slab, first))
                                              : integer(1, i32.times(lanes_));
      if (!f_.target.has_byte_dot) {
        std::vector<int> twice;
        for (int lane = 0; lane < lanes_ * 2; ++lane) twice.push_back(lane / 2 * 2);
        each = f_.reinterpret(each, i16.times(lanes_ * 2));
        each = f_.shuffle(each, each, twice);
      }
      sub_scales.push_back(each);
    }
    const auto finish = format_.size == slab_size ? block_finisher(record, block) : nullptr;
    each_row([&](const Operand& row) {
      const Operand x = row_slab(slab_in(block, slab), row);
      Operand sum = finish ? integer(0, i32) : f_.load(i32.times(lanes_), of_row(sums_, row));
      for (int first = 0; first < 8; first += run)
        sum =
            f_.add(sum, dot(std::span(quads).subspan(first, run), f_.address(x, i32, first), sub_scales[first / run]));
      if (finish) {
        finish(row, sum);
      } else {
        f_.store(sum, of_row(sums_, row));
      }
    });
  }

  const Kernel& kernel_;
  const Product& product_;
  const BlockLayout& layout_;
  const BlockFormat& format_;
  const int lanes_;
  const Int depth_;
  const bool rounds_;
  const bool is_signed_;
  const int row_slab_bytes_;
  const int factors_;
  const Int rows_together_;  ///< The most that share their weights.
  const int streams_;        ///< The panels that a task reads at once.
  const lir::Vectorized body_;
  Function f_;
  Operand count_;   ///< Of the rows in this task.
  Operand totals_;  ///< Of the panel at hand.
  Operand sums_;
  Operand row_factors_;
};

}  // namespace

// AVX-512 lacks an instruction that the path without VNNI needs.
BlockLayout block_layout_for(const BlockFormat& format, const Target& target) {
  return {format, target.has_byte_dot ? target.lanes : std::min(target.lanes, 8), false};
}

Schedule schedule_blocks(const Kernel& kernel, const Target& target) { return BlockSchedule(kernel, target).build(); }

}  // namespace ferrule::cpu
