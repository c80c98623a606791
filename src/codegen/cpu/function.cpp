#include "codegen/cpu/function.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"

namespace ferrule::cpu {
namespace {

Operand repeated(const std::string& literal, Type type) {
  return {type, type.lanes == 1 ? literal : fmt::format("splat ({} {})", type.element, literal)};
}

/// How a type appears in the name of an overloaded intrinsic.
std::string suffix_of(Type type) {
  static const std::map<std::string_view, std::string_view> renamed{
      {"float", "f32"}, {"double", "f64"}, {"half", "f16"}, {"ptr", "p0"}};
  const std::string_view element = renamed.contains(type.element) ? renamed.at(type.element) : type.element;
  return type.lanes == 1 ? std::string(element) : fmt::format("v{}{}", type.lanes, element);
}

}  // namespace

int Type::bytes() const {
  if (element == "half") return 2 * lanes;
  if (element == "float") return 4 * lanes;
  const int bits = element.starts_with('i') ? std::stoi(std::string(element.substr(1))) : 64;
  return (bits + 7) / 8 * lanes;
}

Operand integer(Int value, Type type) {
  if (type.element == "i1") return repeated(value != 0 ? "true" : "false", type);
  const int unused = 64 - type.times(1).bytes() * 8;
  return repeated(std::to_string(static_cast<Int>(static_cast<std::uint64_t>(value) << unused) >> unused), type);
}

Operand real(double value, Type type) {
  const double exact = type.element == "float" ? static_cast<float>(value) : value;
  return repeated(fmt::format("0x{:016X}", std::bit_cast<std::uint64_t>(exact)), type);
}

Operand lane_numbers(Type type, Int step) {
  std::vector<std::string> lanes;
  for (int lane = 0; lane < type.lanes; ++lane) lanes.push_back(fmt::format("{} {}", type.element, lane * step));
  return {type, type.lanes == 1 ? "0" : fmt::format("<{}>", fmt::join(lanes, ", "))};
}

Operand Function::emit(Type type, const std::string& instruction) {
  Operand result{type, fmt::format("%v{}", next_name_++)};
  body_ += type.element == "void" ? fmt::format("  {}\n", instruction)
                                  : fmt::format("  {} = {}\n", result.name, instruction);
  return result;
}

Operand Function::emit_on_entry(Type type, const std::string& instruction) {
  Operand result{type, fmt::format("%v{}", next_name_++)};
  entry_ += fmt::format("  {} = {}\n", result.name, instruction);
  return result;
}

Operand Function::argument(int position, Type type) {
  Operand result{type, fmt::format("%argument{}", position)};
  if (loaded_arguments_.insert(position).second) {
    const Operand slot = emit_on_entry(pointer, fmt::format("getelementptr i64, ptr %arguments, i64 {}", position));
    entry_ += fmt::format("  {} = load {}, {}\n", result.name, type.text(), slot.typed());
  }
  return result;
}

Operand Function::zeros(Int bytes) {
  zero_bytes_ = std::max(zero_bytes_, bytes);
  return {pointer, "@zeros"};
}

Operand Function::global(const Operand& value) {
  const std::string symbol = fmt::format("@\"{}\"", value.typed());
  declarations_.insert(fmt::format("{} = internal constant {}\n", symbol, value.typed()));
  return {pointer, symbol};
}

Operand Function::stack(Int bytes) { return emit_on_entry(pointer, fmt::format("alloca [{} x i8], align 64", bytes)); }

Operand Function::binary(std::string_view op, const Operand& a, const Operand& b) {
  const int lanes = std::max(a.type.lanes, b.type.lanes);
  const Operand left = splat(a, lanes);
  return emit(left.type, fmt::format("{} {}, {}", op, left.typed(), splat(b, lanes).name));
}

Operand Function::compare(std::string_view op, const Operand& a, const Operand& b) {
  Operand result = binary(op, a, b);
  result.type.element = "i1";
  return result;
}

Operand Function::select(const Operand& condition, const Operand& a, const Operand& b) {
  const int lanes = std::max({condition.type.lanes, a.type.lanes, b.type.lanes});
  const Operand left = splat(a, lanes);
  return emit(left.type, fmt::format("select {}, {}, {}", condition.typed(), left.typed(), splat(b, lanes).typed()));
}

Operand Function::convert(std::string_view op, const Operand& a, std::string_view element) {
  if (a.type.element == element) return a;
  return emit(a.type.of(element), fmt::format("{} {} to {}", op, a.typed(), a.type.of(element).text()));
}

Operand Function::reinterpret(const Operand& a, Type type) {
  return a.type == type ? a : emit(type, fmt::format("bitcast {} to {}", a.typed(), type.text()));
}

Operand Function::unary(std::string_view op, const Operand& a) {
  return emit(a.type, fmt::format("{} {}", op, a.typed()));
}

Operand Function::intrinsic(std::string_view intrinsic_name, Operands operands) {
  int lanes = 1;
  for (const Operand& operand : operands) lanes = std::max(lanes, operand.type.lanes);
  for (Operand& operand : operands) operand = splat(operand, lanes);
  return call(fmt::format("llvm.{}.{}", intrinsic_name, suffix_of(operands[0].type)), operands[0].type, operands);
}

Operand Function::call(const std::string& callee, Type result, const Operands& operands) {
  std::vector<std::string> types;
  std::vector<std::string> values;
  for (const Operand& operand : operands) {
    types.push_back(operand.type.text());
    values.push_back(operand.typed());
  }
  declarations_.insert(fmt::format("declare {} @{}({})\n", result.text(), callee, fmt::join(types, ", ")));
  return emit(result, fmt::format("call {} @{}({})", result.text(), callee, fmt::join(values, ", ")));
}

Operand Function::pinned(const Operand& vector) {
  return emit(vector.type, fmt::format(R"(call {} asm sideeffect "", "=v,0"({}) nounwind memory(none))",
                                       vector.type.text(), vector.typed()));
}

Operand Function::splat(const Operand& a, int lanes) {
  if (a.type.lanes == lanes) return a;
  ensure(a.type.lanes == 1, "vectors of different widths meet");
  if (a.name[0] != '%') return repeated(a.name, a.type.times(lanes));
  const Operand first = insert({a.type.times(lanes), "poison"}, a, 0);
  return shuffle(first, first, std::vector<int>(lanes, 0));
}

Operand Function::extract(const Operand& vector, int lane) {
  return vector.type.lanes == 1
             ? vector
             : emit(vector.type.times(1), fmt::format("extractelement {}, i32 {}", vector.typed(), lane));
}

Operand Function::insert(const Operand& vector, const Operand& value, int lane) {
  if (vector.type.lanes == 1) return value;
  return emit(vector.type, fmt::format("insertelement {}, {}, i32 {}", vector.typed(), value.typed(), lane));
}

Operand Function::shuffle(const Operand& a, const Operand& b, const std::vector<int>& lanes) {
  if (lanes.size() == 1) return lanes[0] < a.type.lanes ? extract(a, lanes[0]) : extract(b, lanes[0] - a.type.lanes);
  return emit(a.type.times(static_cast<int>(lanes.size())),
              fmt::format("shufflevector {}, {}, <{} x i32> <i32 {}>", a.typed(), b.typed(), lanes.size(),
                          fmt::join(lanes, ", i32 ")));
}

Operand Function::address(const Operand& base, Type type, const Operand& offset) {
  if (offset.name == "0") return base;
  return emit(pointer.times(offset.type.lanes),
              fmt::format("getelementptr {}, {}, {}", type.element, base.typed(), offset.typed()));
}

// The caller's arrays, and weights in their file while they are packed, may have any alignment.
Operand Function::load(Type type, const Operand& from) {
  return emit(type, fmt::format("load {}, {}, align 1", type.text(), from.typed()));
}

void Function::store(const Operand& value, const Operand& to) {
  emit({"void"}, fmt::format("store {}, {}, align 1", value.typed(), to.typed()));
}

void Function::stream(const Operand& value, const Operand& to) {
  emit({"void"}, fmt::format("store {}, {}, align 32, !nontemporal !{{i32 1}}", value.typed(), to.typed()));
}

void Function::fence() { call("llvm.x86.sse.sfence", {"void"}, {}); }

Operand Function::masked_load(Type type, const Operand& from, const Operand& mask) {
  const std::string callee = fmt::format("llvm.masked.{}.{}.{}", from.type.lanes == 1 ? "load" : "gather",
                                         suffix_of(type), suffix_of(from.type));
  return call(callee, type,
              {from, integer(type.times(1).bytes(), i32), splat(mask, type.lanes), {type, "zeroinitializer"}});
}

void Function::masked_store(const Operand& value, const Operand& to, const Operand& mask) {
  const std::string callee = fmt::format("llvm.masked.{}.{}.{}", to.type.lanes == 1 ? "store" : "scatter",
                                         suffix_of(value.type), suffix_of(to.type));
  call(callee, {"void"}, {value, to, integer(value.type.times(1).bytes(), i32), splat(mask, value.type.lanes)});
}

void Function::prefetch(const Operand& at) {
  call("llvm.prefetch.p0", {"void"}, {at, integer(0, i32), integer(2, i32), integer(1, i32)});
}

Variable Function::variable(const Operand& initial) {
  Variable result{initial.type, emit_on_entry(pointer, "alloca " + initial.type.text())};
  set(result, initial);
  return result;
}

// The test is at the bottom, so that each iteration takes one branch.
void Function::loop(const Operand& first, const Operand& limit, const Operand& step,
                    const std::function<void(Operand)>& body) {
  const std::string top = new_label();
  const std::string exit = new_label();
  const Variable counter = variable(first);
  const Operand enters = less(first, limit);
  body_ += fmt::format("  br {}, label %{}, label %{}\n{}:\n", enters.typed(), top, exit, top);
  const Operand index = get(counter);
  body(index);
  const Operand next = binary("add nsw", index, step);
  set(counter, next);
  const Operand repeats = less(next, limit);
  body_ += fmt::format("  br {}, label %{}, label %{}\n{}:\n", repeats.typed(), top, exit, exit);
}

void Function::loop_while(const std::function<Operand()>& condition, const std::function<void()>& body) {
  const std::string test = new_label();
  const std::string top = new_label();
  const std::string exit = new_label();
  body_ += fmt::format("  br label %{}\n{}:\n", test, test);
  const Operand continues = condition();
  body_ += fmt::format("  br {}, label %{}, label %{}\n{}:\n", continues.typed(), top, exit, top);
  body();
  body_ += fmt::format("  br label %{}\n{}:\n", test, exit);
}

void Function::when(const Operand& condition, const std::function<void()>& then,
                    const std::function<void()>& otherwise) {
  const std::string yes = new_label();
  const std::string no = new_label();
  const std::string done = new_label();
  body_ += fmt::format("  br {}, label %{}, label %{}\n{}:\n", condition.typed(), yes, no, yes);
  then();
  body_ += fmt::format("  br label %{}\n{}:\n", done, no);
  if (otherwise) otherwise();
  body_ += fmt::format("  br label %{}\n{}:\n", done, done);
}

std::string Function::text() const {
  const std::string zeros =
      zero_bytes_ == 0 ? ""
                       : fmt::format("@zeros = internal constant [{} x i8] zeroinitializer, align 64\n", zero_bytes_);
  return fmt::format(
      "{}{}define void @{}(ptr noalias %arguments, i64 %begin, i64 %end, ptr noalias %scratch) nounwind "
      "\"no-builtins\" "
      "\"min-legal-vector-width\"=\"512\" \"prefer-vector-width\"=\"512\" {{\n{}{}  ret void\n}}\n",
      zeros, fmt::join(declarations_, ""), name, entry_, body_);
}

}  // namespace ferrule::cpu
