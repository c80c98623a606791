#include "codegen/cpu/arithmetic.hpp"

#include <numeric>

#include "codegen/cpu/formulas.hpp"

namespace ferrule::cpu {
namespace {

std::vector<int> lane_range(int first, int count) {
  std::vector<int> lanes(count);
  std::iota(lanes.begin(), lanes.end(), first);
  return lanes;
}

Operand cast(Function& f, const Operand& x, DType from, DType to) {
  const Type target = register_type(to);
  if (to == DType::boolean) return f.compare(is_float(from) ? "fcmp une" : "icmp ne", x, constant({}, from));
  if (is_float(to)) {
    const char* op = is_float(from)            ? (to == DType::f64 ? "fpext" : "fptrunc")
                     : is_signed_integer(from) ? "sitofp"
                                               : "uitofp";
    return from_memory(f, to_memory(f, f.convert(op, x, target.element), to), to);
  }
  if (is_float(from)) {
    // Through a wider integer, so that a value out of range wraps, as it does in NumPy.
    const Operand wide =
        f.convert(to == DType::u64 ? "fptoui" : "fptosi", x, bits_of(to) < 32 || to == DType::i32 ? "i32" : "i64");
    return f.convert("trunc", f.unary("freeze", wide), target.element);
  }
  return f.convert(bits_of(to) < bits_of(from) ? "trunc"
                   : is_signed_integer(from)   ? "sext"
                                               : "zext",
                   x, target.element);
}

Operand apply_to_floats(Function& f, Scalar op, DType dtype, const Operand& a, const Operand& b) {
  const auto extreme = [&](const char* comparison) {
    // One instruction keeps a NaN in `a`. One in `b` sets every bit, which is cheaper than a blend.
    const Operand chosen = f.select(f.compare(comparison, b, a), b, a);
    const std::string_view bits = dtype == DType::f64 ? "i64" : "i32";
    const Operand poison = f.convert("sext", f.compare("fcmp uno", b, b), bits);
    return f.convert("bitcast", f.binary("or", f.convert("bitcast", chosen, bits), poison), chosen.type.element);
  };
  switch (op) {
    case Scalar::neg: return f.unary("fneg", a);
    case Scalar::abs: return f.intrinsic("fabs", {a});
    case Scalar::sqrt:
    case Scalar::floor:
    case Scalar::ceil: return f.intrinsic(info_of(op).name, {a});
    case Scalar::round: return f.intrinsic("roundeven", {a});
    case Scalar::add: return f.binary("fadd", a, b);
    case Scalar::sub: return f.binary("fsub", a, b);
    case Scalar::mul: return f.binary("fmul", a, b);
    case Scalar::div: return f.binary("fdiv", a, b);
    case Scalar::min: return extreme("fcmp olt");
    case Scalar::max: return extreme("fcmp ogt");
    case Scalar::eq: return f.compare("fcmp oeq", a, b);
    case Scalar::ne: return f.compare("fcmp une", a, b);
    case Scalar::lt: return f.compare("fcmp olt", a, b);
    case Scalar::le: return f.compare("fcmp ole", a, b);
    default: return float_function(f, op, a, b);
  }
}

// The processor traps on a zero divisor, and on the lowest value over -1.
Operand divide(Function& f, Scalar op, bool is_signed, const Operand& a, const Operand& b) {
  const auto number = [&](Int value) { return integer(value, b.type); };
  Operand is_special = f.compare("icmp eq", b, number(0));
  if (is_signed) is_special = f.binary("or", is_special, f.compare("icmp eq", b, number(-1)));
  const Operand result =
      f.binary(fmt::format("{}{}", is_signed ? "s" : "u", info_of(op).name), a, f.select(is_special, number(1), b));
  return op == Scalar::rem ? result : f.select(is_special, f.binary("mul", a, b), result);
}

Operand apply_to_integers(Function& f, Scalar op, DType dtype, const Operand& a, const Operand& b) {
  const bool is_signed = is_signed_integer(dtype);
  const auto number = [&](Int value) { return integer(value, a.type.times(1)); };
  const auto less = [&] { return f.compare(is_signed ? "icmp slt" : "icmp ult", a, b); };
  const auto shift = [&](const char* instruction) {
    const Operand shifted = f.binary(instruction, a, f.intrinsic("umin", {b, number(bits_of(dtype) - 1)}));
    if (op == Scalar::shift_right && is_signed) return shifted;
    return f.select(f.compare("icmp ult", b, number(bits_of(dtype))), shifted, number(0));
  };
  switch (op) {
    case Scalar::neg: return f.sub(number(0), a);
    case Scalar::abs: return is_signed ? f.max(a, f.sub(number(0), a)) : a;
    case Scalar::bit_not: return f.binary("xor", a, number(-1));
    case Scalar::div:
    case Scalar::rem: return divide(f, op, is_signed, a, b);
    case Scalar::min: return f.select(less(), a, b);
    case Scalar::max: return f.select(less(), b, a);
    case Scalar::shift_left: return shift("shl");
    case Scalar::shift_right: return shift(is_signed ? "ashr" : "lshr");
    case Scalar::eq: return f.compare("icmp eq", a, b);
    case Scalar::ne: return f.compare("icmp ne", a, b);
    case Scalar::lt: return less();
    case Scalar::le: return f.compare(is_signed ? "icmp sle" : "icmp ule", a, b);
    default: return f.binary(info_of(op).name, a, b);
  }
}

}  // namespace

Type memory_type(DType dtype) {
  if (dtype == DType::f16) return {"half"};
  if (dtype == DType::f32) return f32;
  if (dtype == DType::f64) return {"double"};
  switch (size_of(dtype)) {
    case 1: return i8;
    case 2: return {"i16"};
    case 4: return i32;
    default: return i64;
  }
}

Type register_type(DType dtype) { return dtype == DType::boolean ? i1 : is_half(dtype) ? f32 : memory_type(dtype); }

Operand from_memory(Function& f, const Operand& stored, DType dtype) {
  if (dtype == DType::boolean) return f.compare("icmp ne", stored, integer(0, i8));
  if (dtype == DType::f16) return f.convert("fpext", stored, "float");
  if (dtype != DType::bf16) return stored;
  return f.convert("bitcast", f.binary("shl", f.convert("zext", stored, "i32"), integer(16, i32)), "float");
}

Operand to_memory(Function& f, const Operand& value, DType dtype) {
  if (dtype == DType::boolean) return f.convert("zext", value, "i8");
  if (dtype == DType::f16) return f.convert("fptrunc", value, "half");
  if (dtype != DType::bf16) return value;
  const Operand bits = f.convert("bitcast", value, "i32");
  const Operand is_odd = f.binary("and", f.binary("lshr", bits, integer(16, i32)), integer(1, i32));
  const Operand rounded = f.binary("lshr", f.add(f.add(bits, integer(0x7fff, i32)), is_odd), integer(16, i32));
  return f.convert("trunc", f.select(f.compare("fcmp uno", value, value), integer(0x7fc0, i32), rounded), "i16");
}

Operand narrowed(Function& f, const Operand& value, DType storage) {
  const int lanes = value.type.lanes;
  if (storage != DType::bf16 || !f.target.has_bf16_dot || lanes < 16) return to_memory(f, value, storage);
  if (lanes == 16)
    return f.reinterpret(f.call("llvm.x86.avx512bf16.cvtneps2bf16.512", {"bfloat", 16}, {value}), {"i16", 16});
  const auto half = [&](int first) {
    return narrowed(f, f.shuffle(value, value, lane_range(first, lanes / 2)), storage);
  };
  const Operand low = half(0);
  return f.shuffle(low, half(lanes / 2), lane_range(0, lanes));
}

Operand constant(Number number, DType dtype) {
  if (is_storage_only(dtype)) return integer(*scalar_tensor(dtype, number).values<std::uint8_t>().data(), i8);
  return is_float(dtype) ? real(number.real, register_type(dtype)) : integer(number.integer, register_type(dtype));
}

Operand apply(Function& f, Scalar op, DType from, DType to, const Operands& operands) {
  const Operand& a = operands.front();
  if (op == Scalar::cast) return cast(f, a, from, to);
  if (op == Scalar::bitcast)
    return from_memory(f, f.convert("bitcast", to_memory(f, a, from), memory_type(to).element), to);
  if (op == Scalar::select) return f.select(a, operands[1], operands[2]);
  return (is_float(from) ? apply_to_floats : apply_to_integers)(f, op, from, a, operands.back());
}

Operand exponential(Function& f, const Operand& x) { return float_function(f, Scalar::exp, x, x); }

Operand across_lanes(Function& f, Scalar op, DType dtype, Operand vector) {
  while (vector.type.lanes > 1) {
    const int half = vector.type.lanes / 2;
    const Operand low = f.shuffle(vector, vector, lane_range(0, half));
    vector = apply(f, op, dtype, dtype, {low, f.shuffle(vector, vector, lane_range(half, half))});
  }
  return vector;
}

}  // namespace ferrule::cpu
