#include "codegen/cuda/printer.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "graph/graph.hpp"

namespace ferrule::cuda {
namespace {

using AtomKind = sym::Atom::Kind;
using Kind = lir::Instruction::Kind;
using gpu::fits_int;

constexpr Int max_prefetched_bytes = 32 << 10;

}  // namespace

void Code::add(const std::string& line) {
  if (line.starts_with('}')) --depth_;
  text_ += std::string(static_cast<std::size_t>(depth_) * 2, ' ') + line + '\n';
  if (line.ends_with('{')) ++depth_;
}

BodyPrinter BodyPrinter::with(Expr coordinate, const std::string& name, bool is_narrow) const {
  BodyPrinter copy = *this;
  if (coordinate.atom()) {
    copy.coordinates_[coordinate.atom()] = {is_narrow || !fits_int(coordinate) ? name : fmt::format("int({})", name),
                                            is_narrow || fits_int(coordinate)};
  }
  return copy;
}

BodyPrinter BodyPrinter::at_offset(const std::string& offset, const Exprs& extents, int first) const {
  const Expr flat = sym::coordinate(body_.kernel.axes() + 1, sym::product(extents));
  std::optional<BodyPrinter> bound(*this);
  const Exprs position = ir::unflatten(flat, extents);
  for (int i = 0; i < std::ssize(extents); ++i) {
    const std::string name = code_.fresh_name();
    code_.line("const auto {} = {};", name, with(flat, offset).index(position[i]));
    bound.emplace(bound->with(sym::coordinate(first + i, extents[i]), name));
  }
  return *bound;
}

// Arithmetic stays in 32 bits wherever its range is known to allow it.
BodyPrinter::Index BodyPrinter::atom(const sym::Atom& atom) {
  if (coordinates_.contains(&atom)) return coordinates_.at(&atom);
  if (&atom == body_.lane.atom()) return {"lane", true};
  if (atom.kind == AtomKind::symbol) return {atom.name, false};
  if (atom.kind == AtomKind::variable) return {value(atom.number), false};
  ensure(atom.kind != AtomKind::coordinate, "a coordinate is used outside its loop");
  Index result = sum(atom.operands.front());
  for (const Expr& operand : std::span(atom.operands).subspan(1)) {
    const Index next = sum(operand);
    const bool is_mod = atom.kind == AtomKind::mod;
    if (atom.kind != AtomKind::floor_div && !is_mod) {
      const char* function = atom.kind == AtomKind::min ? "min" : atom.kind == AtomKind::max ? "max" : "first_not_one";
      result = {fmt::format("{}(i64({}), i64({}))", function, result.text, next.text), false};
    } else if (operand.constant() && sym::known_nonnegative(atom.operands.front())) {
      const bool is_narrow = result.is_narrow && next.is_narrow;
      result = {fmt::format("{}({}({}) {} {})", is_narrow ? "int" : "i64", is_narrow ? "u32" : "u64", result.text,
                            is_mod ? '%' : '/', next.text),
                is_narrow};
    } else {
      const bool is_narrow = result.is_narrow && sym::known_nonnegative(atom.operands.front());
      result = {fmt::format("{}{}({}, {})", is_narrow ? "narrow_" : "", is_mod ? "modulo" : "quotient", result.text,
                            next.text),
                is_narrow};
    }
  }
  if (!result.is_narrow && fits_int(Expr::of(&atom))) return {fmt::format("int({})", result.text), true};
  return result;
}

BodyPrinter::Index BodyPrinter::sum(Expr e) {
  if (e.atom()) return atom(*e.atom());
  if (const auto number = e.constant())
    return {fits_int(e) ? std::to_string(*number) : literal({.integer = *number}, DType::i64), fits_int(e)};
  std::vector<std::string> wide;
  std::vector<std::string> narrow;
  Expr narrow_sum = 0;
  for (const sym::Term& term : e.terms()) {
    std::vector<std::string> factors;
    bool is_narrow = fits_int(Expr::of(term)) && fits_int(narrow_sum + Expr::of(term));
    for (const sym::Atom* factor : term.factors) {
      const Index part = atom(*factor);
      factors.push_back(part.text);
      is_narrow &= part.is_narrow;
    }
    if (term.coefficient != 1 || factors.empty()) factors.push_back(sum(term.coefficient).text);
    if (is_narrow) narrow_sum += Expr::of(term);
    if (!is_narrow) factors.front() = fmt::format("i64({})", factors.front());
    (is_narrow ? narrow : wide).push_back(fmt::to_string(fmt::join(factors, " * ")));
  }
  if (wide.empty()) return {fmt::format("({})", fmt::join(narrow, " + ")), true};
  if (!narrow.empty()) wide.push_back(fmt::format("({})", fmt::join(narrow, " + ")));
  return {fmt::format("({})", fmt::join(wide, " + ")), false};
}

std::string BodyPrinter::index(Expr e) { return sum(e).text; }

std::string BodyPrinter::index_split_by(Expr e, Expr leaf) {
  const Expr moving = gpu::terms_with(e, leaf);
  return fmt::format("{}({}) + {}", fits_int(e) ? "" : "i64", index(e - moving), index(moving));
}

void BodyPrinter::each_lane(const std::string& statement) {
  code_.line("UNROLLED for (int lane = 0; lane < {}; ++lane) {}", lanes_, statement);
}

std::string BodyPrinter::all_pass(const Exprs& guards) {
  std::vector<std::string> tests;
  for (const Expr& guard : guards) tests.push_back(index(guard) + " >= 0");
  return tests.empty() ? "true" : fmt::to_string(fmt::join(tests, " && "));
}

std::string BodyPrinter::define(int id, const std::string& expression) {
  const std::string name = code_.fresh_name();
  const std::string type = register_type(body_.kernel.body[id].dtype);
  if (!body_.varies[id]) {
    code_.line("const {} {} = {};", type, name, expression);
    return name;
  }
  code_.line("{} {}[{}];", type, name, lanes_);
  each_lane(fmt::format("{}[lane] = {};", name, expression));
  return name + "[lane]";
}

std::string BodyPrinter::load(int id) {
  const lir::Instruction& instruction = body_.kernel.body[id];
  const lir::Access& access = instruction.access;
  const std::string exists = all_pass(access.guards);
  std::string element;
  if (is_packed(access)) {
    const std::string offset = index(body_.first_lane(access.offset));
    const std::string pack = code_.fresh_name();
    code_.line("const auto {} = load_pack<{}>(b{} + {}, {});", pack, lanes_, access.buffer, offset, exists);
    element = fmt::format("widen({}.at[lane])", pack);
  } else {
    element = fmt::format("widen(b{}[{}])", access.buffer, index(access.offset));
  }
  // A pack that does not exist is zeros already.
  return define(id, access.guards.empty() || (is_packed(access) && instruction.fills_with_zero())
                        ? element
                        : fmt::format("{} ? {} : {}", exists, element, literal(instruction.number, instruction.dtype)));
}

std::string BodyPrinter::value(int id) {
  if (values_.contains(id)) return values_.at(id);
  const lir::Instruction& instruction = body_.kernel.body[id];
  std::vector<std::string> operands;
  for (const int operand : instruction.operands) operands.push_back(value(operand));
  switch (instruction.kind) {
    case Kind::constant: return literal(instruction.number, instruction.dtype);
    case Kind::index: return values_[id] = define(id, index(instruction.access.offset));
    case Kind::load: return values_[id] = load(id);
    case Kind::check:
      if (instruction.site == lir::no_site) return values_[id] = define(id, operands[0]);
      return values_[id] = define(id, fmt::format("failure.check({}, {}, {})", operands[0],
                                                  index(instruction.access.offset), instruction.site));
    case Kind::scalar:
      return values_[id] = define(id, operation(instruction.op, body_.kernel.body[instruction.operands.back()].dtype,
                                                instruction.dtype, operands));
    default: internal_error("the schedule has not provided a value");
  }
}

std::string BodyPrinter::with_term(const lir::Instruction& reduction, int term, const std::string& total) {
  const lir::Instruction& product = body_.kernel.body[term];
  if (!gpu::adds_product(reduction, product))
    return operation(reduction.op, reduction.dtype, reduction.dtype, {total, value(term)});
  const std::string left = value(product.operands[0]);
  return fmt::format("fma{}({}, {}, {})", product.dtype == DType::f64 ? "" : "f", left, value(product.operands[1]),
                     total);
}

std::string BodyPrinter::result(int store) {
  const lir::Store& wanted = body_.kernel.stores[store];
  const lir::Instruction& last = body_.kernel.body[wanted.value];
  const bool rounds_twice = gpu::rounds_twice(body_.kernel, wanted) && !values_.contains(wanted.value);
  const std::string computed = value(rounds_twice ? last.operands[0] : wanted.value);
  std::string name = code_.fresh_name();
  code_.line("Pack<{}, {}> {};", memory_type(body_.kernel.buffers[wanted.access.buffer]), lanes_, name);
  each_lane(fmt::format("assign({}.at[lane], {});", name, computed));
  return name;
}

void BodyPrinter::store_all(const std::vector<int>& stores) {
  std::vector<std::string> results;
  for (const int number : stores) results.push_back(result(number));
  for (std::size_t i = 0; i < stores.size(); ++i) store(results[i], stores[i]);
}

void BodyPrinter::store(const std::string& result, int store) {
  const auto& [access, stored_value, condition, combine] = body_.kernel.stores[store];
  const std::string only_if = condition ? fmt::format("if ({}) ", value(*condition)) : "";
  if (is_packed(access) && !combine && !(condition && body_.varies[*condition])) {
    return code_.line("{}store_pack(b{} + {}, {});", only_if, access.buffer, index(body_.first_lane(access.offset)),
                      result);
  }
  const std::string element = fmt::format("b{}[{}]", access.buffer, index(access.offset));
  if (!combine) return each_lane(fmt::format("{}{} = {}.at[lane];", only_if, element, result));
  const DType dtype = body_.kernel.body[stored_value].dtype;
  if (combine == Scalar::add && (dtype == DType::f32 || dtype == DType::f64 || dtype == DType::i32) &&
      dtype == body_.kernel.buffers[access.buffer])
    return each_lane(fmt::format("{}atomicAdd(&{}, {}.at[lane]);", only_if, element, result));
  const std::string combined = operation(*combine, dtype, dtype, {"old", fmt::format("widen({}.at[lane])", result)});
  each_lane(fmt::format("{}update_atomically(&{}, [&](auto old) {{ return {}; }});", only_if, element, combined));
}

void open_problem(Code& code, const lir::Kernel& kernel, int lanes) {
  code.add("struct Arguments {");
  for (std::size_t i = 0; i < kernel.buffers.size(); ++i) code.line("{}* b{};", memory_type(kernel.buffers[i]), i);
  for (int i = 0; i < kernel.scalars; ++i) code.line("i64 {};", lir::parameter(i));
  code.add("IndexError* error;");
  code.add("i64 first_site;");
  code.add("};");
  code.add("struct Problem : Arguments {");
  code.add("mutable IndexError failure;");
  code.line("static constexpr int lanes = {};", lanes);
  code.line("using Result = Pack<{}, lanes>;", memory_type(kernel.buffers[kernel.stores.front().access.buffer]));
}

void close_problem(Code& code, const lir::Kernel& kernel, int threads, int blocks_per_sm, const std::string& statement,
                   bool takes_tensor_maps) {
  code.add("};");
  code.line("extern \"C\" __global__ void __launch_bounds__({}, {}) kernel(const Arguments arguments{}) {{", threads,
            blocks_per_sm, takes_tensor_maps ? ", const __grid_constant__ TensorMaps maps" : "");
  code.add("const Problem problem{arguments};");
  for (std::size_t i = 0; i < kernel.buffers.size(); ++i) {
    const Int bytes = kernel.constant_bytes[i];
    if (bytes > 0 && bytes <= max_prefetched_bytes) code.line("prefetch_small(problem.b{}, {});", i, bytes);
  }
  code.add(statement);
  if (kernel.has(Kind::check)) code.add("problem.failure.report(arguments.error, arguments.first_site);");
  code.add("}");
}

}  // namespace ferrule::cuda
