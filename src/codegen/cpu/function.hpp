// A small builder for the LLVM IR of one kernel. It writes text, which is what `inspect` shows and the cache hashes.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "base/number.hpp"
#include "codegen/cpu/target.hpp"

namespace ferrule::cpu {

struct Type {
  std::string_view element;  ///< As LLVM spells it.
  int lanes = 1;

  Type of(std::string_view other) const { return {other, lanes}; }
  Type times(int count) const { return {element, count}; }
  int bytes() const;
  std::string text() const { return lanes == 1 ? std::string(element) : fmt::format("<{} x {}>", lanes, element); }
  bool operator==(const Type&) const = default;
};

constexpr Type i1{"i1"};
constexpr Type i8{"i8"};
constexpr Type i32{"i32"};
constexpr Type i64{"i64"};
constexpr Type f32{"float"};
constexpr Type pointer{"ptr"};

/// A constant, or the result of an instruction.
struct Operand {
  Operand() = default;
  Operand(Type type, std::string name) : type(type), name(std::move(name)) {}
  Operand(Int number) : Operand(i64, std::to_string(number)) {}
  Operand(int number) : Operand(Int{number}) {}

  Type type;
  std::string name;

  std::string typed() const { return type.text() + " " + name; }
};
using Operands = std::vector<Operand>;

Operand integer(Int value, Type type);
Operand real(double value, Type type = f32);
/// 0, step, 2 * step...
Operand lane_numbers(Type type, Int step = 1);

/// A value that changes. It lives on the stack until LLVM puts it in a register.
struct Variable {
  Type type;
  Operand address;
};

/// The function is `void kernel(i64* arguments, i64 begin, i64 end, ptr scratch)`. Where a scalar meets a vector, it
/// is broadcast.
class Function {
 public:
  static constexpr const char* name = "kernel";
  explicit Function(const Target& processor) : target(processor) {}

  const Target& target;
  const Operand begin{i64, "%begin"};
  const Operand end{i64, "%end"};
  const Operand scratch{pointer, "%scratch"};

  /// Loaded once, on entry.
  Operand argument(int position, Type type);
  /// At least `bytes` of zeros, for reads that fall outside a tensor.
  Operand zeros(Int bytes);
  /// The address of a constant.
  Operand global(const Operand& value);
  Operand stack(Int bytes);

  Operand binary(std::string_view op, const Operand& a, const Operand& b);
  /// `op` is such as "icmp slt" or "fcmp olt".
  Operand compare(std::string_view op, const Operand& a, const Operand& b);
  Operand select(const Operand& condition, const Operand& a, const Operand& b);
  Operand convert(std::string_view op, const Operand& a, std::string_view element);
  Operand reinterpret(const Operand& a, Type type);
  Operand unary(std::string_view op, const Operand& a);
  /// An intrinsic, such as "fma", whose operands and result all have one type.
  Operand intrinsic(std::string_view intrinsic_name, Operands operands);
  Operand call(const std::string& callee, Type result, const Operands& operands);

  Operand add(const Operand& a, const Operand& b) { return b.name == "0" ? a : binary("add", a, b); }
  Operand sub(const Operand& a, const Operand& b) { return binary("sub", a, b); }
  Operand mul(const Operand& a, const Operand& b) { return b.name == "1" ? a : binary("mul", a, b); }
  Operand min(const Operand& a, const Operand& b) { return intrinsic("smin", {a, b}); }
  Operand max(const Operand& a, const Operand& b) { return intrinsic("smax", {a, b}); }
  Operand less(const Operand& a, const Operand& b) { return compare("icmp slt", a, b); }
  Operand fma(const Operand& a, const Operand& b, const Operand& c) { return intrinsic("fma", {a, b, c}); }

  Operand splat(const Operand& a, int lanes);
  Operand extract(const Operand& vector, int lane);
  Operand insert(const Operand& vector, const Operand& value, int lane);
  /// Lanes of `b` are numbered after those of `a`.
  Operand shuffle(const Operand& a, const Operand& b, const std::vector<int>& lanes);

  /// `offset` counts elements of `type`. A vector of offsets gives a vector of addresses.
  Operand address(const Operand& base, Type type, const Operand& offset);
  /// The same address, with its origin hidden. In a loop that reads at many fixed offsets from an
  /// outer loop's address, LLVM would keep a counter for each, and spill them.
  Operand opaque(const Operand& at) { return call("llvm.ptrmask.p0.i64", pointer, {at, INT64_MAX}); }
  /// The same x86 vector, finished here and in a register. LLVM would regroup a run of integer sums, and spill the
  /// terms.
  Operand pinned(const Operand& vector);
  Operand load(Type type, const Operand& from);
  void store(const Operand& value, const Operand& to);
  /// Past the caches, to an address that is a multiple of 32. Other threads see it only after `fence`.
  void stream(const Operand& value, const Operand& to);
  void fence();
  /// Contiguous for one address, and a gather or a scatter for a vector of them. Masked lanes read as zero.
  Operand masked_load(Type type, const Operand& from, const Operand& mask);
  void masked_store(const Operand& value, const Operand& to, const Operand& mask);
  /// Into the second-level cache.
  void prefetch(const Operand& at);

  Variable variable(const Operand& initial);
  Operand get(const Variable& from) { return load(from.type, from.address); }
  void set(const Variable& to, const Operand& value) { store(splat(value, to.type.lanes), to.address); }

  void loop(const Operand& first, const Operand& limit, const Operand& step, const std::function<void(Operand)>& body);
  void loop_while(const std::function<Operand()>& condition, const std::function<void()>& body);
  void when(const Operand& condition, const std::function<void()>& then, const std::function<void()>& otherwise = {});

  std::string text() const;

 private:
  Operand emit(Type type, const std::string& instruction);
  Operand emit_on_entry(Type type, const std::string& instruction);
  std::string new_label() { return fmt::format("b{}", next_name_++); }

  std::string entry_;
  std::string body_;
  std::set<std::string> declarations_;
  std::set<int> loaded_arguments_;
  Int zero_bytes_ = 0;
  int next_name_ = 0;
};

}  // namespace ferrule::cpu
