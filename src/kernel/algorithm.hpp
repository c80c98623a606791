// What every back end asks of an `Algorithm` kernel.
#pragma once

#include "kernel/kernel.hpp"

namespace ferrule::lir {

/// The instructions that compute its operands.
inline const std::vector<int>& algorithm_operands(const Kernel& kernel) {
  return kernel.body[kernel.find(Instruction::Kind::product)].operands;
}
/// The axis of the operands that comes last.
inline int position_axis(const Kernel& kernel) { return kernel.outer_axes; }
inline Expr row_length(const Kernel& kernel) { return kernel.extents[position_axis(kernel)]; }
/// One of `ir::sizes_of_algorithm`.
inline Expr algorithm_size(const Kernel& kernel, int number) {
  return kernel.extents.at(position_axis(kernel) + 1 + number);
}

struct SortSizes {
  explicit SortSizes(const Kernel& kernel)
      : run(sym::max(algorithm_size(kernel, 0), 0)),
        kept(algorithm_size(kernel, 1)),
        length(algorithm_size(kernel, 2)),
        runs(kept == length ? 1 : sym::ceil_div(length, sym::max(kept, 1))),
        longest(sym::min(run, row_length(kernel))) {}

  Expr run;
  Expr kept;
  Expr length;   ///< Of a row of the result.
  Expr runs;     ///< In a row.
  Expr longest;  ///< The most words that a run has.
};

struct FftShape {
  enum Axis : std::uint8_t { group_axis, row_axis };
  enum Operand : std::uint8_t { cosine, sine, scale, re, im };

  explicit FftShape(const Kernel& kernel);

  bool is_real;
  /// A real signal of fixed, even length is transformed as a complex one of half that length.
  bool is_packed;
  /// Whether the signal lies in memory with neighbouring rows next to each other, and not neighbouring points.
  bool reads_across;
  Expr length;
  Expr points;
  Expr bins;
  Ints radices;  ///< None if the length is symbolic.
};

}  // namespace ferrule::lir
