// Finds the rows of a product that share their expert.
#include <bit>

#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {

Run expert_rows(Function& f, BodyEmitter emitter, const lir::Product& product, const Operand& tile, Int height) {
  if (!product.runs) return {tile, 1};
  const Operand starts = emitter.address(product.runs->starts);
  const auto start_of = [&](const Operand& run) { return f.load(i64, f.address(starts, i64, run)); };
  const auto first_tile_of = [&](const Operand& run) { return f.add(f.binary("udiv", start_of(run), height), run); };
  // A binary search for the last run that starts by this tile.
  Operand run = 0;
  for (auto step = static_cast<Int>(std::bit_floor<std::uint64_t>(product.runs->count)); step > 0; step /= 2) {
    const Operand later = f.min(f.add(run, step), product.runs->count - 1);
    run = f.select(f.less(tile, first_tile_of(later)), run, later);
  }
  const Operand first = f.add(start_of(run), f.mul(f.sub(tile, first_tile_of(run)), height));
  return {first, f.max(f.min(f.sub(start_of(f.add(run, 1)), first), height), 0)};
}

}  // namespace ferrule::cpu
