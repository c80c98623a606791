#include "codegen/cpu/formulas.hpp"

#include "base/check.hpp"
#include "codegen/cpu/arithmetic.hpp"
#include "codegen/math/transcendental.hpp"

namespace ferrule::cpu {
namespace {

using math::Op, math::Register;

class VectorMath final : public math::Emitter {
 public:
  explicit VectorMath(Function& f) : f_(f) {}

  Register adopt(const Operand& value, DType type) {
    values_.push_back(value);
    return {this, static_cast<int>(values_.size()) - 1, type};
  }
  Operand operand_of(const Register& x) const { return values_[x.id]; }

  Register constant(Number number, DType type) override { return adopt(cpu::constant(number, type), type); }
  bool has_fast_f64() const override { return true; }
  Register emit(Op op, DType type, std::initializer_list<Register> operands) override {
    Operands x;
    for (const Register& operand : operands) x.push_back(operand_of(operand));
    return adopt(instruction(op, operands.begin()->type, type, x), type);
  }

 private:
  Operand instruction(Op op, DType from, DType to, const Operands& x) {
    switch (op) {
      case Op::add: return f_.binary("fadd", x[0], x[1]);
      case Op::subtract: return f_.binary(is_float(from) ? "fsub" : "sub", x[0], x[1]);
      case Op::multiply: return f_.binary("fmul", x[0], x[1]);
      case Op::divide: return f_.binary("fdiv", x[0], x[1]);
      case Op::negate: return f_.unary("fneg", x[0]);
      case Op::multiply_add:
      case Op::cancelling_multiply_add: return f_.fma(x[0], x[1], x[2]);
      case Op::magnitude: return f_.intrinsic("fabs", x);
      case Op::square_root: return f_.intrinsic("sqrt", x);
      case Op::truncate: return f_.intrinsic("trunc", x);
      case Op::less: return f_.compare("fcmp olt", x[0], x[1]);
      case Op::greater: return f_.compare("fcmp ogt", x[0], x[1]);
      case Op::equal: return f_.compare(is_float(from) ? "fcmp oeq" : "icmp eq", x[0], x[1]);
      case Op::select: return f_.select(x[0], x[1], x[2]);
      case Op::bit_and: return f_.binary("and", x[0], x[1]);
      case Op::bit_or: return f_.binary("or", x[0], x[1]);
      case Op::bit_xor: return f_.binary("xor", x[0], x[1]);
      case Op::shift_left: return f_.binary("shl", x[0], x[1]);
      case Op::shift_right: return f_.binary("ashr", x[0], x[1]);
      case Op::convert: return apply(f_, Scalar::cast, from, to, x);
      case Op::bitcast: return f_.convert("bitcast", x[0], register_type(to).element);
    }
    internal_error("a formula has an unknown operation");
  }

  Function& f_;
  Operands values_;
};

/// Calls the C library once for each lane, in double precision.
Operand library_call(Function& f, std::string_view name, const Operands& operands) {
  int lanes = 1;
  for (const Operand& operand : operands) lanes = std::max(lanes, operand.type.lanes);
  const Type type = operands[0].type.times(lanes);
  const auto call = [&](const Operands& scalars) {
    Operands arguments;
    for (const Operand& scalar : scalars) arguments.push_back(f.convert("fpext", scalar, "double"));
    return f.convert("fptrunc", f.call(std::string(name), {"double"}, arguments), type.element);
  };
  if (lanes == 1) return call(operands);
  // A loop over the lanes in memory. A call for each would make long kernels slow to compile.
  std::vector<Variable> copies;
  for (const Operand& operand : operands) copies.push_back(f.variable(f.splat(operand, lanes)));
  f.loop(0, lanes, 1, [&](const Operand& lane) {
    Operands scalars;
    for (const Variable& copy : copies) scalars.push_back(f.load(type.times(1), f.address(copy.address, type, lane)));
    f.store(call(scalars), f.address(copies.front().address, type, lane));
  });
  return f.get(copies.front());
}

/// Only the missing lanes take the library's result, so that none depends on its neighbours.
Operand completed(Function& f, const VectorMath& emitter, const math::Partial& partial, std::string_view name,
                  const Operands& operands) {
  const Operand value = emitter.operand_of(partial.value.held());
  const Operand is_missing = emitter.operand_of(partial.is_missing.bits);
  const Variable result = f.variable(value);
  f.when(across_lanes(f, Scalar::bit_or, DType::boolean, is_missing),
         [&] { f.set(result, f.select(is_missing, library_call(f, name, operands), value)); });
  return f.get(result);
}

}  // namespace

Operand float_function(Function& f, Scalar op, const Operand& a, const Operand& b) {
  VectorMath emitter(f);
  const DType type = a.type.element == "double" ? DType::f64 : DType::f32;
  const math::Real x = emitter.adopt(a, type);
  const math::Real y = emitter.adopt(b, type);
  switch (op) {
    case Scalar::sin:
    case Scalar::cos:
    case Scalar::tan: return completed(f, emitter, periodic_function_of(op, x), info_of(op).name, {a});
    case Scalar::rem: return completed(f, emitter, truncated_remainder(x, y), "fmod", {a, b});
    case Scalar::pow: return emitter.operand_of(power(x, y).held());
    default: return emitter.operand_of(function_of(op, x).held());
  }
}

}  // namespace ferrule::cpu
