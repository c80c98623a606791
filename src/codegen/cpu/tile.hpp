#pragma once

#include "codegen/cpu/function.hpp"

namespace ferrule::cpu {

/// Products go along their depth a word at a time: one f32 or f64, two bf16 or i16, or four bytes.
inline int elements_per_word(DType lhs) { return std::max(4 / static_cast<int>(size_of(lhs)), 1); }
inline Type sum_type(DType lhs) {
  if (lhs == DType::f64) return {"double"};
  return is_float(lhs) ? f32 : i32;
}
inline Type word_type(DType lhs) { return size_of(lhs) >= 4 ? sum_type(lhs) : i32; }
/// The sums in one register.
inline int lanes_of(DType lhs, const Target& target) { return target.lanes * 4 / sum_type(lhs).bytes(); }

/// A block of sums that stays in registers: the inner loop of every product.
class Tile {
 public:
  using Source = std::function<Operand(int position)>;

  Tile(Function& f, DType lhs, int rows, int vectors);

  /// Adds the outer product of a word for each row and a vector of words for each column.
  void accumulate(const Source& word_of_row, const Source& vector_of_column);

  /// To or from dense, row-major memory.
  void load(const Operand& from);
  void store(const Operand& to);
  /// Adds the sums to those in memory. A long sum that goes block by block in this way rounds less.
  void add_to(const Operand& totals);

  /// For totals in f64. Moving the sums there leaves zeros.
  Int wide_bytes() const { return std::ssize(sums_) * f_.target.lanes * 8; }
  void clear_wide(const Operand& totals);
  void move_to_wide(const Operand& totals);
  void load_wide(const Operand& totals);

 private:
  Operand multiply_add(const Operand& left, const Operand& right, const Operand& sum);
  Operand place(const Operand& base, std::size_t i) {
    return f_.address(base, f32, static_cast<Int>(i) * f_.target.lanes);
  }
  Type wide() const { return {"double", f_.target.lanes}; }
  Operand wide_place(const Operand& base, std::size_t i) { return place(base, 2 * i); }

  Function& f_;
  DType lhs_;
  int rows_;
  int vectors_;
  std::vector<Variable> sums_;
};

/// Calls `step(k)` for k from 0 to `count`, `unroll` at a time, and `each_round` once for each such round.
inline void unrolled_loop(Function& f, const Operand& count, std::optional<Int> known_count, int unroll,
                          const std::function<void(const Operand& base, int offset)>& step,
                          const std::function<void()>& each_round = {}) {
  const Operand whole =
      known_count ? Operand(*known_count / unroll * unroll) : f.sub(count, f.binary("urem", count, unroll));
  if (whole.name != "0") {
    f.loop(0, whole, unroll, [&](const Operand& base) {
      if (each_round) each_round();
      for (int offset = 0; offset < unroll; ++offset) step(base, offset);
    });
  }
  if (!known_count) return f.loop(whole, count, 1, [&](const Operand& k) { step(k, 0); });
  for (int offset = 0; offset < *known_count % unroll; ++offset) step(whole, offset);
}

}  // namespace ferrule::cpu
