// The product of some rows with one packed panel of the right operand, which products and convolutions share.
#pragma once

#include "codegen/cpu/arithmetic.hpp"
#include "codegen/cpu/target.hpp"
#include "codegen/cpu/tile.hpp"
#include "sym/expr.hpp"

namespace ferrule::cpu {

struct TileShape {
  int rows;
  int vectors;
};

class PanelProduct {
 public:
  PanelProduct(Function& f, Expr columns, DType lhs, DType weights);

  const TileShape shape;
  const int width;

  /// Weights come from memory. From now on, each multiplication fetches its share of `bytes` at `next`, so that they
  /// have all arrived once `rows` rows have been multiplied over `words`.
  void prefetch_during(const Operand& next, const Operand& bytes, const Operand& rows, const Operand& words);

  /// Evenly spaced runs of bytes.
  struct Runs {
    Operand start;
    Int count = 0;
    Operand stride;
    Int bytes = 0;
    Int bytes_at_once = 0;
  };
  /// From now on, each round of a multiplication fetches some of these, until all have arrived.
  void prefetch_runs(const Runs& runs);
  /// Adds the products of rows that start at `starts` with a panel, over `count` words.
  void accumulate(Tile& tile, Operands starts, Operand panel, const Operand& count, std::optional<Int> known_count);

  /// Covers rows `first` to `limit` with tiles. `fill` gets a tile and its rows, of which spare ones repeat the last,
  /// and `finish` gets the first of them and how many are real. `all_rows` says which tile heights are worth having.
  void for_each_tile(const Operand& first, const Operand& limit, Expr all_rows,
                     const std::function<void(Tile&, const Operands& rows)>& fill,
                     const std::function<void(const Operand& row, const Operand& count)>& finish);

 private:
  void prefetch_next_run(const Variable& fetched);

  Function& f_;
  const int lanes_;
  const DType lhs_;
  const DType weights_;
  std::optional<Variable> prefetched_;
  Operand prefetch_step_;
  Runs runs_;
  std::optional<Variable> runs_fetched_;
};

}  // namespace ferrule::cpu
