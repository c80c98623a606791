// The scalar ops of `base/scalar.hpp`, as C++ expressions.
#include <bit>
#include <cmath>

#include "base/check.hpp"
#include "codegen/cuda/printer.hpp"

namespace ferrule::cuda {
namespace {

std::string cast(const std::string& x, DType from, DType to) {
  if (to == DType::boolean) return fmt::format("({} != 0)", x);
  if (to == DType::f8e4m3) return fmt::format("float8_code({})", x);
  if (is_half(to)) return fmt::format("rounded_to({}(), f32({}))", memory_type(to), x);
  // Through a wider integer, so that a value out of range wraps, as it does in NumPy.
  const bool wraps = is_float(from) && is_integer(to) && to != DType::u64 && to != DType::i32;
  return wraps ? fmt::format("{}({}({}))", register_type(to), bits_of(to) < 32 ? "i32" : "i64", x)
               : fmt::format("{}({})", register_type(to), x);
}

const char* symbol_of(Scalar op) {
  static const std::map<Scalar, const char*> symbols{
      {Scalar::add, "+"},     {Scalar::sub, "-"},    {Scalar::mul, "*"},     {Scalar::div, "/"},
      {Scalar::bit_and, "&"}, {Scalar::bit_or, "|"}, {Scalar::bit_xor, "^"}, {Scalar::eq, "=="},
      {Scalar::ne, "!="},     {Scalar::lt, "<"},     {Scalar::le, "<="}};
  return symbols.contains(op) ? symbols.at(op) : nullptr;
}

std::string on_integers(Scalar op, DType dtype, const std::string& a, const std::string& b) {
  const std::string type = register_type(dtype);
  // Signed overflow is undefined, and unsigned overflow wraps.
  const char* wrapping = bits_of(dtype) == 64 ? "u64" : "u32";
  switch (op) {
    case Scalar::neg: return fmt::format("{}(0 - {}({}))", type, wrapping, a);
    case Scalar::abs:
      return is_signed_integer(dtype) ? fmt::format("({} < 0 ? {} : {})", a, on_integers(Scalar::neg, dtype, a, b), a)
                                      : a;
    case Scalar::bit_not: return fmt::format("{}({}{})", type, dtype == DType::boolean ? '!' : '~', a);
    case Scalar::div:
    case Scalar::rem: return fmt::format("integer_{}<{}>({}, {})", info_of(op).name, type, a, b);
    case Scalar::shift_left:
    case Scalar::shift_right: return fmt::format("{}<{}>({}, {})", info_of(op).name, type, a, b);
    default: return fmt::format("{}({}({}) {} {}({}))", type, wrapping, a, symbol_of(op), wrapping, b);
  }
}

}  // namespace

std::string memory_type(DType dtype) {
  return dtype == DType::boolean ? "flag" : is_storage_only(dtype) ? "u8" : std::string(name_of(dtype));
}

std::string register_type(DType dtype) {
  return dtype == DType::boolean ? "bool" : is_half(dtype) ? "f32" : memory_type(dtype);
}

std::string literal(Number number, DType dtype) {
  if (is_storage_only(dtype)) return fmt::format("u8({})", *scalar_tensor(dtype, number).values<std::uint8_t>().data());
  if (!is_float(dtype)) {
    const bool is_small = number.integer > INT32_MIN && number.integer <= INT32_MAX;
    return is_small ? fmt::format("{}({})", register_type(dtype), number.integer)
                    : fmt::format("{}({:#x}ull)", register_type(dtype), static_cast<std::uint64_t>(number.integer));
  }
  if (std::isfinite(number.real))
    return dtype == DType::f64 ? fmt::format("({:.17e})", number.real) : fmt::format("({:.9e}f)", number.real);
  return fmt::format("{}(__uint_as_float({:#x}))", register_type(dtype),
                     std::bit_cast<std::uint32_t>(static_cast<float>(number.real)));
}

std::string operation(Scalar op, DType from, DType to, const std::vector<std::string>& operands) {
  const std::string& a = operands.front();
  const std::string& b = operands.back();
  if (op == Scalar::cast) return cast(a, from, to);
  if (op == Scalar::bitcast)
    return fmt::format("widen(bit_cast<{}>(narrow<{}>({})))", memory_type(to), memory_type(from), a);
  if (op == Scalar::select) return fmt::format("({} ? {} : {})", a, operands[1], b);
  if (op == Scalar::min || op == Scalar::max) return fmt::format("{}imum({}, {})", info_of(op).name, a, b);
  if (!is_float(from) && !is_comparison(op)) return on_integers(op, from, a, b);
  if (symbol_of(op)) return fmt::format("({} {} {})", a, symbol_of(op), b);
  if (op == Scalar::neg) return fmt::format("(-{})", a);
  std::string_view name = info_of(op).name;
  if (is_half(from) && (op == Scalar::erf || op == Scalar::tanh)) return fmt::format("quick_{}({})", name, a);
  if (op == Scalar::abs) name = "fabs";
  if (op == Scalar::round) name = "rint";
  if (op == Scalar::rem) name = "fmod";
  return fmt::format("{}{}({})", name, from == DType::f64 ? "" : "f", fmt::join(operands, ", "));
}

}  // namespace ferrule::cuda
