// Intel's AMX: eight registers of 16 rows by 64 bytes, and one instruction that multiplies two of them into a third.
#pragma once

#include "codegen/cpu/function.hpp"
#include "sym/expr.hpp"

namespace ferrule::cpu {

class MatrixUnit {
 public:
  /// Sums come in squares of this side: four registers of them, which leaves four for the operands.
  static constexpr int side = 32;
  /// The words of depth that one instruction takes.
  static constexpr int step = 16;

  static bool multiplies(DType lhs, const Target& target) {
    return target.has_matrix_unit && (lhs == DType::bf16 || lhs == DType::u8);
  }

  /// The bytes from row to row for a depth of so many words. An odd number of cache lines uses every cache set.
  static Expr row_stride(Expr words) { return sym::floor_div(sym::ceil_div(words, step), 2) * 128 + 64; }

  /// Emits `body` with the registers set up. They are given back after it, or every task switch would save them.
  static void use(Function& f, const std::function<void()>& body);

  struct Product {
    DType lhs;
    Operand rows;  ///< `side` of them must be readable, and end in zeros up to a whole step.
    Operand stride;
    Operand row_count;  ///< The sums of any further rows are not wanted.
    Operand panel;      ///< `side` words for each word of depth.
    Operand words;
    Operand sums;
    std::function<void()> each_step;
    bool panel_is_large = false;  ///< It then leaves the first-level cache to the rows.
  };
  static void multiply(Function& f, const Product& product);
};

}  // namespace ferrule::cpu
