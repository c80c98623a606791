// Describes a scatter that adds whole rows to its skeleton.
#include <algorithm>

#include "codegen/cuda/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using lir::Kernel;

// More owners share the rows more finely, and each reads every index.
constexpr int owners = 256;
constexpr Int max_threads = 256;
// Narrower rows would leave most of a warp idle.
constexpr Int least_width = 8;

}  // namespace

bool adds_rows(const Kernel& kernel) {
  if (!kernel.is_atomic()) return false;
  const auto& [access, value, condition, combine] = kernel.only_store();
  const DType dtype = kernel.buffers[access.buffer];
  if (combine != Scalar::add || (dtype != DType::f32 && dtype != DType::f64) || kernel.axes() == 0) return false;
  const Expr column = kernel.coordinate(kernel.axes() - 1);
  const Int width = kernel.extents.back().constant().value_or(0);
  const std::vector<bool> varies = varies_with(kernel, {&column, 1});
  const auto moves = [&](int id) { return id != value && varies[id]; };
  return width >= least_width && width <= INT32_MAX && !(access.offset - column).depends_on(column) &&
         (access.offset - column).divisor() % width == 0 &&
         std::ranges::none_of(kernel.only_store().dependencies(), moves);
}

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
  const auto threads = static_cast<int>(std::min((width + 31) / 32 * 32, max_threads));
  close_problem(code, kernel, threads, 1, "add_rows(problem);");
  return {code.text(), sym::ceil_div(width, threads) * owners, threads};
}

}  // namespace ferrule::cuda
