// Describes a scatter that adds whole rows to its skeleton.
#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel;

// About one for each SM. More would share the rows more finely, but each reads every index.
constexpr Int wanted_blocks = 128;
constexpr int threads = 1024;

}  // namespace

Schedule schedule_added_rows(const Kernel& kernel) {
  const auto& [access, value, condition, combine] = kernel.only_store();
  const int last = kernel.axes() - 1;
  const Int width = *kernel.extents[last].constant();
  const Exprs leading = ir::part(kernel.extents, 0, last);
  const Expr at = sym::coordinate(kernel.axes(), sym::product(leading));
  const Exprs position = ir::joined(ir::unflatten(at, leading), {kernel.coordinate(last)});
  const lir::Vectorized body = lir::vectorize(substituted(kernel, sym::at(position)), std::nullopt, 1);

  Code code;
  code.add("#include \"scatter.cuh\"");
  open_problem(code, kernel, 1);
  const BodyPrinter printer = BodyPrinter(code, body, 1).with(at, "at").with(kernel.coordinate(last), "column", true);
  const Int parts = (width + 31) / 32;
  const Int owners = std::max<Int>(wanted_blocks / parts, 1);
  code.line("static constexpr int owners = {}, width = {};", owners, width);
  code.line("DEVICE i64 count() const {{ return {}; }}", BodyPrinter(printer).index(sym::product(leading)));
  code.line("DEVICE auto table() const {{ return b{}; }}", access.buffer);
  code.add("DEVICE i64 row_of(i64 at) const {");
  BodyPrinter row = printer;
  const std::string number =
      row.index(sym::floor_div(body.kernel.only_store().access.offset - kernel.coordinate(last), width));
  code.line("return {} ? {} : -1;", condition ? row.value(*condition) : "true", number);
  code.add("}");
  code.line("DEVICE {} term(i64 at, int column) const {{", memory_type(kernel.buffers[access.buffer]));
  code.line("return {};", BodyPrinter(printer).value(value));
  code.add("}");
  close_problem(code, kernel, threads, 1, "add_rows(problem);");
  return {code.text(), parts * owners, threads};
}

}  // namespace ferrule::cuda
