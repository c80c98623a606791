#include "codegen/cpu/algorithms.hpp"

#include <bit>

#include "base/check.hpp"
#include "ops/forest.hpp"

namespace ferrule::cpu {
namespace {

lir::Vectorized vectorize_anywhere(const lir::Kernel& kernel, int axis, int lanes) {
  const Expr along = kernel.coordinate(axis);
  const Expr lane = sym::coordinate(kernel.axes(), lanes);
  return {substituted(kernel, sym::replacing(along, along + lane)), along, lane, varies_with(kernel, {&along, 1})};
}

}  // namespace

Schedule schedule_algorithm(const lir::Kernel& kernel, const Target& target) {
  static const std::map<const ir::Op*, Schedule (*)(const lir::Kernel&, const Target&)> schedules{
      {&ir::op::sort_runs, schedule_sort_runs},   {&ir::op::merge_runs, schedule_merge_runs},
      {&ir::op::pack_flags, schedule_pack_flags}, {&ir::op::flag_offsets, schedule_flag_offsets},
      {&ir::op::suppress, schedule_suppress},     {&ir::op::fft, schedule_fft},
      {&ir::op::forest, schedule_forest}};
  return schedules.at(kernel.as<lir::Algorithm>().op)(kernel, target);
}

OperandReader::OperandReader(Function& f, const lir::Kernel& kernel)
    : f_(f), kernel_(kernel), lanes_(1), start_(Start::anywhere), body_(lir::vectorize(kernel, std::nullopt, 1)) {}

OperandReader::OperandReader(Function& f, const lir::Kernel& kernel, int axis, int lanes, Start start)
    : f_(f),
      kernel_(kernel),
      axis_(axis),
      lanes_(lanes),
      start_(start),
      body_(start == Start::aligned || kernel.coordinate(axis) == 0 ? lir::vectorize(kernel, axis, lanes)
                                                                    : vectorize_anywhere(kernel, axis, lanes)) {}

Operands OperandReader::compute(BodyEmitter emitter, const std::vector<int>& operands) const {
  if (!emitter.mask()) load_alternate_elements(emitter);
  Operands values;
  for (const int operand : operands)
    values.push_back(f_.splat(emitter.value(algorithm_operands(kernel_)[operand]), lanes_));
  return values;
}

// The parts of complex numbers would otherwise be gathered. The two loads overlap, so as not to pass the last element.
void OperandReader::load_alternate_elements(BodyEmitter& emitter) const {
  for (int id = 0; id < std::ssize(body_.kernel.body) && lanes_ > 1; ++id) {
    const lir::Instruction& load = body_.kernel.body[id];
    if (load.kind != lir::Instruction::Kind::load || !load.access.guards.empty() || !load.dependencies().empty() ||
        body_.stride_of(load.access.offset) != 2) {
      continue;
    }
    const DType stored = kernel_.buffers[load.access.buffer];
    const Type type = memory_type(stored).times(lanes_);
    const Operand from = emitter.address(load.access);
    std::vector<int> chosen;
    for (int lane = 0; lane < lanes_; ++lane) chosen.push_back(2 * lane + (2 * lane < lanes_ ? 0 : 1));
    const Operand low = f_.load(type, from);
    const Operand high = f_.load(type, f_.address(from, type, lanes_ - 1));
    emitter.set(id, from_memory(f_, f_.shuffle(low, high, chosen), stored));
  }
}

BodyEmitter OperandReader::emitter_at(Operands position) const {
  Exprs coordinates;
  for (int i = 0; i < std::ssize(position); ++i) {
    const int axis = i + 1 == std::ssize(position) ? position_axis(kernel_) : i;
    coordinates.push_back(axis == axis_ ? body_.group : kernel_.coordinate(axis));
    if (axis == axis_ && start_ == Start::aligned)
      position[i] = f_.binary("lshr", position[i], std::countr_zero(static_cast<unsigned>(lanes_)));
  }
  return BodyEmitter(f_, body_, lanes_).with(coordinates, position);
}

std::optional<Operand> OperandReader::source(const Operands& position) const {
  const Expr row = kernel_.coordinate(kernel_.outer_axes - 2);
  for (const lir::Access& load : loads_of(body_.kernel.body)) {
    if (kernel_.constant_bytes[load.buffer] == 0 && load.dependencies().empty() && load.offset.depends_on(row))
      return emitter_at(position).address(load);
  }
  return std::nullopt;
}

Operands OperandReader::read_all(const std::vector<int>& operands, const Operands& position,
                                 const std::optional<Operand>& count) const {
  const BodyEmitter emitter = emitter_at(position);
  if (!count) return compute(emitter, operands);
  std::vector<Variable> results;
  for (const int operand : operands) {
    const Type type = register_type(kernel_.body[algorithm_operands(kernel_)[operand]].dtype).times(lanes_);
    results.push_back(f_.variable({type, "zeroinitializer"}));
  }
  const auto keep = [&](const Operands& computed) {
    for (std::size_t i = 0; i < computed.size(); ++i) f_.set(results[i], computed[i]);
  };
  f_.when(
      f_.less(*count, lanes_), [&] { keep(compute(emitter.with_lanes(*count), operands)); },
      [&] { keep(compute(emitter, operands)); });
  Operands values;
  for (const Variable& each : results) values.push_back(f_.get(each));
  return values;
}

Operands OperandReader::split(const Operand& task, const Exprs& extents) const {
  BodyEmitter emitter(f_, body_, lanes_);
  return split_task(f_, emitter, task, extents);
}

Operand OperandReader::result(const Operand& offset) const {
  const int buffer = kernel_.only_store().access.buffer;
  return f_.address(f_.argument(buffer, pointer), memory_type(kernel_.buffers[buffer]), offset);
}

Operand first_lanes(Function& f, const Operand& count, int lanes) {
  return f.less(lane_numbers(i32.times(lanes)), f.convert("trunc", f.min(count, lanes), "i32"));
}

void store_first(Function& f, const Operand& lanes, const Operand& count, const Operand& to) {
  f.when(
      f.less(count, lanes.type.lanes), [&] { f.masked_store(lanes, to, first_lanes(f, count, lanes.type.lanes)); },
      [&] { f.store(lanes, to); });
}

void for_each_bit(Function& f, const Operand& bits, const std::function<void(const Operand&)>& visit) {
  const Variable rest = f.variable(bits);
  f.loop_while([&] { return f.compare("icmp ne", f.get(rest), 0); },
               [&] {
                 const Operand now = f.get(rest);
                 visit(f.call("llvm.cttz.i64", i64, {now, integer(1, i1)}));
                 f.set(rest, f.binary("and", now, f.sub(now, 1)));
               });
}

Operand bits_of_lanes(Function& f, const Operand& flags) {
  static const std::map<int, Type> words{{4, {"i4"}}, {8, i8}, {16, {"i16"}}, {32, i32}};
  return f.convert("zext", f.reinterpret(flags, words.at(flags.type.lanes)), "i64");
}

Operand floor_log2(Function& f, const Operand& x) {
  return f.sub(63, f.call("llvm.ctlz.i64", i64, {x, integer(1, i1)}));
}

}  // namespace ferrule::cpu
