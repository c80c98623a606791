// Describes a recurrent layer to its skeleton.
#include <numeric>

#include "base/memory.hpp"
#include "codegen/cuda/printer.hpp"
#include "codegen/cuda/schedules.hpp"

namespace ferrule::cuda {
namespace {

using lir::Instruction, lir::Kernel, lir::Recurrence;
using enum Recurrence::Axis;

// As `recurrence.cuh` has them.
constexpr Int slice_units = 8;
constexpr Int tile_rows = 16;
constexpr int warps = 8;
constexpr Int max_gates = 4;
// With more, a tiled product for each step is faster.
constexpr Int max_rows = 128;

Int slices_of(Int units) { return (units + slice_units - 1) / slice_units; }

/// Of a column of weights in shared memory. Neighbouring columns start in different halves of the banks.
Int column_bytes(DType weights, Int terms) { return round_up(terms * static_cast<Int>(size_of(weights)), 128) + 64; }

Int shared_bytes_for(DType weights, Int terms, Int gates) {
  const Int partial_sums = 2 * tile_rows * warps * slice_units * 4;
  return gates * (slice_units * column_bytes(weights, terms) + partial_sums);
}

/// The threads that share a unit in `small_recurrence.cuh`, if the layer is small enough.
std::optional<Int> parts_in_one_block(Int units, Int terms, Int gates) {
  constexpr Int most_threads = 512;
  constexpr Int most_weights_in_thread = 96;
  Int parts = 1;
  while (parts < 32 && 2 * parts * units <= most_threads && 2 * parts * 8 <= terms) parts *= 2;
  const bool fits =
      units * parts <= most_threads && gates * round_up(terms, 4 * parts) / parts <= most_weights_in_thread;
  return fits ? std::optional(parts) : std::nullopt;
}

}  // namespace

bool suits_recurrence(const Target& target, DType weights, Expr rows, Int units, Int gates) {
  return (weights == DType::f32 || is_half(weights)) && gates <= max_gates && rows.range().low <= max_rows &&
         slices_of(units) <= target.usual_sms() && shared_bytes_for(weights, units, gates) <= target.shared_bytes();
}

Schedule schedule_recurrence(const Kernel& kernel, const Target& target) {
  const auto& [weights, exchange, fed_back] = kernel.as<Recurrence>();
  const DType element = kernel.buffers[weights.buffer];
  const auto size_along = [&](int axis) { return kernel.extents[axis].constant().value_or(0); };
  const lir::Vectorized body = lir::vectorize(kernel, std::nullopt, 1);

  const std::optional<Int> parts = parts_in_one_block(size_along(unit), size_along(depth), size_along(gate));

  Code code;
  code.line("#include \"{}recurrence.cuh\"", parts ? "small_" : "");
  open_problem(code, kernel, 1);
  BodyPrinter printer = BodyPrinter(code, body, 1)
                            .with(kernel.coordinate(row), "row", true)
                            .with(kernel.coordinate(unit), "unit", true)
                            .with(kernel.coordinate(step), "step", true)
                            .with(kernel.coordinate(gate), "gate", true)
                            .with(kernel.coordinate(depth), "k", true);
  code.line("using Element = {};", memory_type(element));
  code.line("static constexpr int units = {}, gates = {}, depth = {}, column_bytes = {};", size_along(unit),
            size_along(gate), size_along(depth), column_bytes(element, size_along(depth)));
  code.line("DEVICE int rows() const {{ return {}; }}", printer.index(kernel.extents[row]));
  code.line("DEVICE int steps() const {{ return {}; }}", printer.index(kernel.extents[step]));
  code.line("DEVICE const Element* weights(int gate, int unit, int k) const {{ return b{} + {}; }}", weights.buffer,
            printer.index(weights.offset));
  code.line("DEVICE Element* exchange(int step, int row, int k) const {{ return b{} + {}; }}", exchange.buffer,
            printer.index(exchange.offset));
  const lir::Access& hidden = kernel.stores[fed_back].access;
  code.line("DEVICE f32 first(int row, int unit) const {{ return b{}[{}]; }}", hidden.buffer,
            printer.index(hidden.offset));

  code.add("template <class Multiply>");
  code.add("DEVICE f32 cell(int step, int row, int unit, bool exists, Multiply multiply) const {");
  // These are on their way while the step waits for the one before it.
  for (int id = 0; id < std::ssize(kernel.body); ++id) {
    const Instruction& instruction = kernel.body[id];
    if (instruction.kind == Instruction::Kind::load) printer.value(id);
    if (instruction.kind == Instruction::Kind::product) printer.set(id, fmt::format("sums.at[{}]", instruction.pair));
  }
  code.add("const Pack<f32, 4> sums = multiply();");
  code.add("if (!exists) return 0;");
  std::vector<int> stores(kernel.stores.size());
  std::iota(stores.begin(), stores.end(), 0);
  printer.store_all(stores);
  code.line("return {};", printer.value(kernel.stores[fed_back].value));
  code.add("}");
  if (parts) {
    const auto threads = static_cast<int>(round_up(size_along(unit) * *parts, Int{32}));
    code.line("static constexpr int parts = {};", *parts);
    close_problem(code, kernel, threads, 1, "recur(problem);");
    return {code.text(), kernel.extents[row], threads};
  }
  close_problem(code, kernel, 32 * warps, 1, "recur(problem);");

  // A whole number of blocks for each slice lets each keep its weights.
  const Int slices = slices_of(size_along(unit));
  const Expr copies = sym::min(sym::ceil_div(kernel.extents[row], tile_rows), target.usual_sms() / slices);
  return {code.text(), copies * slices, 32 * warps,
          static_cast<int>(shared_bytes_for(element, size_along(depth), size_along(gate)))};
}

}  // namespace ferrule::cuda
