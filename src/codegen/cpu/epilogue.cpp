// From a product's finished sums to its result.
#include "codegen/cpu/schedules.hpp"

namespace ferrule::cpu {

using lir::Instruction, lir::Kernel;
using enum lir::Product::Axis;

Kernel loading(const Kernel& kernel, const lir::Access& operand, DType dtype) {
  Kernel loader = kernel;
  loader.body = {{.kind = Instruction::Kind::load, .dtype = dtype, .access = operand}};
  loader.stores.clear();
  return loader;
}

void for_each_group_in_panel(Function& f, BodyEmitter outside, Expr group, Expr columns, int lanes,
                             const Operand& panel, int width,
                             const std::function<void(BodyEmitter&, const Operand&)>& body) {
  const Operand first = f.mul(panel, width / lanes);
  Operand limit = f.add(first, width / lanes);
  if (columns.divisor() % width != 0) limit = f.min(limit, outside.index(sym::ceil_div(columns, lanes)));
  for_each_group(f, outside, group, columns, lanes, first, limit,
                 [&](BodyEmitter& inside, const Operand& number) { body(inside, f.mul(f.sub(number, first), lanes)); });
}

void finish_tile(Function& f, const Kernel& kernel, const BodyEmitter& in_batch, Expr group, Type vector,
                 const Sums& sums) {
  const auto finish = [&](BodyEmitter& columns, const Operand& column) {
    f.loop(0, sums.rows, 1, [&](const Operand& row) {
      BodyEmitter element = columns.with(kernel.coordinate(row_axis), f.add(sums.first_row, row));
      const Operand place = f.address(sums.start, vector, f.add(f.mul(row, sums.width), column));
      element.set(kernel.find(Instruction::Kind::product), f.load(vector, place));
      element.store();
    });
  };
  for_each_group_in_panel(f, in_batch, group, kernel.extents[column_axis], vector.lanes, sums.panel, sums.width,
                          finish);
}

bool is_stored_by_columns(const Kernel& kernel, const Target& target) {
  if (sym::estimate(kernel.extents[row_axis]) < target.lanes) return false;
  const auto is_contiguous_along = [&](int axis) {
    const lir::Vectorized body = lir::vectorize(kernel, axis, target.lanes);
    const Expr offset = body.kernel.only_store().access.offset;
    return body.stride_of(offset) == 1 || piece_numbers(body, offset).has_value();
  };
  return !is_contiguous_along(column_axis) && is_contiguous_along(row_axis);
}

void finish_by_columns(Function& f, const Kernel& kernel, const Operand& batch, Type vector, const Sums& sums) {
  const int lanes = vector.lanes;
  // No block of a product has more.
  constexpr Int most_rows = 384;
  // The lanes may start at any row.
  const Expr first_row = sym::coordinate(kernel.axes() + 1, kernel.extents[row_axis]);
  Kernel square =
      substituted(kernel, sym::replacing(kernel.coordinate(row_axis), first_row + sym::coordinate(row_axis, lanes)));
  square.extents[row_axis] = lanes;
  const lir::Vectorized body = lir::vectorize(square, row_axis, lanes);
  BodyEmitter in_batch = BodyEmitter(f, body, lanes).with(kernel.coordinate(batch_axis), batch);

  const Int pitch = most_rows + lanes;
  const Operand turned = f.stack(pitch * vector.bytes());
  const Operand first_column = f.mul(sums.panel, sums.width);
  const Operand columns = f.min(f.sub(in_batch.index(kernel.extents[column_axis]), first_column), sums.width);
  const Operand whole_rows = f.binary("and", sums.rows, -lanes);
  f.loop(0, columns, lanes, [&](const Operand& column) {
    f.loop(0, sums.rows, lanes, [&](const Operand& row) {
      const Operand corner = f.address(sums.start, vector, f.add(f.mul(row, sums.width), column));
      Operands lines;
      for (int i = 0; i < lanes; ++i) lines.push_back(f.load(vector, f.address(corner, vector, i * sums.width)));
      for (Int i = 0; const Operand& line : transposed(f, lines))
        f.store(line, f.address(turned, vector, f.add(row, i++ * pitch)));
    });
    f.loop(0, f.min(f.sub(columns, column), lanes), 1, [&](const Operand& i) {
      const Operand own_column = f.add(f.add(first_column, column), i);
      const auto finish = [&](const BodyEmitter& outside, const Operand& row) {
        const BodyEmitter rows = outside.with(first_row, f.add(sums.first_row, row));
        // Columns are too far apart for the hardware to foresee the next.
        if (!kernel.has(Instruction::Kind::check))
          f.prefetch(
              rows.with(kernel.coordinate(column_axis), f.add(own_column, 1)).address(body.kernel.only_store().access));
        BodyEmitter element = rows.with(kernel.coordinate(column_axis), own_column);
        element.set(kernel.find(Instruction::Kind::product),
                    f.load(vector, f.address(turned, vector, f.add(f.mul(i, pitch), row))));
        element.store();
      };
      f.loop(0, whole_rows, lanes, [&](const Operand& row) { finish(in_batch, row); });
      f.when(f.less(whole_rows, sums.rows),
             [&] { finish(in_batch.with_lanes(f.sub(sums.rows, whole_rows)), whole_rows); });
    });
  });
}

}  // namespace ferrule::cpu
