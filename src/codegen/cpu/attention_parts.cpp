#include <limits>

#include "codegen/cpu/attention.hpp"
#include "kernel/masks.hpp"

namespace ferrule::cpu {

using lir::Attention, lir::Kernel;
using enum Attention::Axis;

Run seen_keys(Function& f, const BodyEmitter& plain, const Kernel& kernel, const Run& heads, const Run& queries,
              int block) {
  const Operand all_keys = BodyEmitter(plain).index(kernel.extents[key_axis]);
  const std::vector<lir::Mask> masks = lir::masks_of(kernel);
  if (masks.empty()) return {0, all_keys};
  const Variable first = f.variable(all_keys);
  const Variable limit = f.variable(0);
  const Operand last_query = f.add(queries.first, f.sub(queries.count, 1));
  f.loop(0, heads.count, 1, [&](const Operand& head) {
    f.loop(0, all_keys, block, [&](const Operand& start) {
      const Operand end = f.min(f.add(start, block), all_keys);
      Operand is_seen = integer(1, i1);
      for (const lir::Mask& mask : masks) {
        const Operand outcome =
            plain.with(kernel.coordinate(head_axis), f.add(heads.first, head))
                .with(kernel.coordinate(query_axis), mask.favours_late_queries ? last_query : queries.first)
                .with(kernel.coordinate(key_axis), mask.favours_late_keys ? f.sub(end, 1) : start)
                .value(mask.test);
        is_seen = f.binary("and", is_seen, f.compare("icmp eq", outcome, integer(mask.shows_if, i1)));
      }
      f.set(first, f.select(is_seen, f.min(f.get(first), start), f.get(first)));
      f.set(limit, f.select(is_seen, f.max(f.get(limit), end), f.get(limit)));
    });
  });
  // Queries that see nothing still take some keys, and so come out as they would have from all.
  const Operand sees_any = f.less(0, f.get(limit));
  const Operand first_key = f.select(sees_any, f.get(first), 0);
  return {first_key, f.select(sees_any, f.sub(f.get(limit), first_key), f.min(all_keys, 1))};
}

Operand start_of_row(const BodyEmitter& plain, const Kernel& kernel, const Attention::Operand& operand,
                     const Operand& head, const Operand& row) {
  return plain.with(kernel.coordinate(head_axis), head)
      .with(kernel.coordinate(operand.row_axis), row)
      .with(kernel.coordinate(operand.width_axis), 0)
      .address(operand.access);
}

Operand load_within(Function& f, Type type, const Operand& row, const Operand& column, int width) {
  const int lanes = f.target.lanes;
  const Operand from = f.address(row, type, column);
  if (width % lanes == 0) return f.load(type.times(lanes), from);
  return f.masked_load(type.times(lanes), from, f.less(f.add(lane_numbers(i64.times(lanes)), column), width));
}

Operand load_floats(Function& f, DType stored, const Operand& row, const Operand& column, int width) {
  return from_memory(f, load_within(f, memory_type(stored), row, column, width), stored);
}

Operand shift_for(Function& f, const Attention& attention, const Operand& peak) {
  if (attention.zeroing != ir::Zeroing::masked) return peak;
  // Keys that are all masked then weigh 0, and not NaN.
  return f.select(f.compare("fcmp oeq", peak, real(-std::numeric_limits<double>::infinity())), real(0), peak);
}

// With no keys at all, the result is zero.
Operand inverse_of_total(Function& f, const Operand& total) {
  return f.select(f.compare("fcmp oeq", total, real(0)), real(0), f.binary("fdiv", real(1), total));
}

Operand normalized(Function& f, const Attention& attention, const Operand& sum, const Operand& inverse) {
  const Operand scaled = f.binary("fmul", sum, inverse);
  return attention.zeroing == ir::Zeroing::nan ? f.select(f.compare("fcmp uno", inverse, inverse), real(0), scaled)
                                               : scaled;
}

}  // namespace ferrule::cpu
