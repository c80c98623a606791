#pragma once

#include "cpu/function.hpp"

namespace ferrule::cpu {

/// A block of sums that stays in registers: the inner loop of every product.
class Tile {
 public:
  using Source = std::function<Operand(int position)>;

  Tile(Function& f, int rows, int vectors, int lanes) : f_(f), rows_(rows), vectors_(vectors) {
    for (int i = 0; i < rows * vectors; ++i) sums_.push_back(f.variable(real(0, f32.times(lanes))));
  }

  /// Adds the outer product of a scalar for each row and a vector for each column.
  void accumulate(const Source& scalar_of_row, const Source& vector_of_column) {
    Operands columns;
    for (int column = 0; column < vectors_; ++column) columns.push_back(vector_of_column(column));
    for (int row = 0; row < rows_; ++row) {
      const Operand scalar = f_.splat(scalar_of_row(row), columns[0].type.lanes);
      for (int column = 0; column < vectors_; ++column)
        f_.set(at(row, column), f_.fma(scalar, columns[column], f_.get(at(row, column))));
    }
  }

  /// To or from dense, row-major memory.
  void load(const Operand& from) {
    for (std::size_t i = 0; i < sums_.size(); ++i) f_.set(sums_[i], f_.load(sums_[i].type, place(from, i)));
  }
  void store(const Operand& to) {
    for (std::size_t i = 0; i < sums_.size(); ++i) f_.store(f_.get(sums_[i]), place(to, i));
  }

 private:
  const Variable& at(int row, int column) const { return sums_[row * vectors_ + column]; }
  Operand place(const Operand& base, std::size_t i) {
    return f_.address(base, f32, static_cast<Int>(i) * sums_[i].type.lanes);
  }

  Function& f_;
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
