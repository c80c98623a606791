#include "codegen/vulkan/value.hpp"

#include <bit>

#include "base/check.hpp"
#include "base/lists.hpp"
#include "codegen/vulkan/shader.hpp"

namespace ferrule::vulkan {
namespace {

using spirv::Glsl, spirv::Op;

DType wider_of(DType a, DType b) {
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_signed_integer(a) ? a : b;
}

/// Gives them all one type.
Values unified(Values values) {
  Shader* shader = nullptr;
  DType type{};
  for (const Value& value : values) {
    if (!value.shader) continue;
    type = shader ? wider_of(type, value.type) : value.type;
    shader = value.shader;
  }
  ensure(shader != nullptr, "an expression has only plain numbers");
  for (Value& value : values) value = typed(*shader, value, type);
  return values;
}

/// The form of an operation for each kind of type.
template <class Form>
struct Forms {
  Form for_floats;
  Form for_signed;
  Form for_unsigned = for_signed;

  Form of(DType type) const {
    if (is_float(type)) return for_floats;
    return is_signed_integer(type) ? for_signed : for_unsigned;
  }
};

Value arithmetic(const Forms<Op>& forms, const Value& a, const Value& b) {
  const Values x = unified({a, b});
  const Value result = x[0].shader->emit(forms.of(x[0].type), x[0].type, {x[0].id, x[1].id});
  if (is_float(result.type)) result.shader->forbid_contraction(result);
  return result;
}

Value bitwise(Op for_booleans, Op for_integers, const Value& a, const Value& b) {
  const Values x = unified({a, b});
  return x[0].shader->emit(x[0].type == DType::boolean ? for_booleans : for_integers, x[0].type, {x[0].id, x[1].id});
}

Value comparison(const Forms<Op>& forms, const Value& a, const Value& b) {
  Values x = unified({a, b});
  if (x[0].type == DType::boolean) x = {convert(x[0], DType::u32), convert(x[1], DType::u32)};
  return x[0].shader->emit(forms.of(x[0].type), DType::boolean, {x[0].id, x[1].id});
}

Value extended(const Forms<Glsl>& forms, const Values& operands) {
  const Values x = unified(operands);
  Shader& shader = *x[0].shader;
  spirv::Operands ids{shader.glsl_set(), static_cast<spirv::Word>(forms.of(x[0].type))};
  for (const Value& each : x) ids.push_back(each.id);
  return shader.emit(Op::ExtInst, x[0].type, ids);
}

bool is_plain(const Value& x, Int number) { return !x.shader && x.type == DType::i64 && x.number.integer == number; }
bool is_whole(const Value& x) { return x.shader && !is_float(x.type); }

}  // namespace

Value operator+(const Value& a, const Value& b) {
  return is_whole(a) && is_plain(b, 0) ? a : arithmetic({Op::FAdd, Op::IAdd}, a, b);
}
Value operator-(const Value& a, const Value& b) { return arithmetic({Op::FSub, Op::ISub}, a, b); }
Value operator*(const Value& a, const Value& b) {
  return is_whole(a) && is_plain(b, 1) ? a : arithmetic({Op::FMul, Op::IMul}, a, b);
}
Value operator/(const Value& a, const Value& b) {
  return is_whole(a) && is_plain(b, 1) ? a : arithmetic({Op::FDiv, Op::SDiv, Op::UDiv}, a, b);
}
// Vulkan leaves its own remainders undefined for negative operands.
Value operator%(const Value& a, const Value& b) {
  const bool is_mask = is_unsigned_integer(a.type) && !b.shader && std::has_single_bit<std::uint64_t>(b.number.integer);
  return is_mask ? a & (b.number.integer - 1) : a - a / b * b;
}
Value operator-(const Value& a) { return a.shader->emit(is_float(a.type) ? Op::FNegate : Op::SNegate, a.type, {a.id}); }

Value operator&(const Value& a, const Value& b) { return bitwise(Op::LogicalAnd, Op::BitwiseAnd, a, b); }
Value operator|(const Value& a, const Value& b) { return bitwise(Op::LogicalOr, Op::BitwiseOr, a, b); }
Value operator^(const Value& a, const Value& b) { return bitwise(Op::LogicalNotEqual, Op::BitwiseXor, a, b); }
Value operator~(const Value& a) {
  return a.shader->emit(a.type == DType::boolean ? Op::LogicalNot : Op::Not, a.type, {a.id});
}

Value operator<<(const Value& a, const Value& bits) {
  if (is_plain(bits, 0)) return a;
  return a.shader->emit(Op::ShiftLeftLogical, a.type, {a.id, typed(*a.shader, bits, DType::u32).id});
}
Value operator>>(const Value& a, const Value& bits) {
  if (is_plain(bits, 0)) return a;
  const Op op = is_signed_integer(a.type) ? Op::ShiftRightArithmetic : Op::ShiftRightLogical;
  return a.shader->emit(op, a.type, {a.id, typed(*a.shader, bits, DType::u32).id});
}

Value operator==(const Value& a, const Value& b) { return comparison({Op::FOrdEqual, Op::IEqual}, a, b); }
Value operator!=(const Value& a, const Value& b) { return comparison({Op::FUnordNotEqual, Op::INotEqual}, a, b); }
Value operator<(const Value& a, const Value& b) {
  return comparison({Op::FOrdLessThan, Op::SLessThan, Op::ULessThan}, a, b);
}
Value operator<=(const Value& a, const Value& b) {
  return comparison({Op::FOrdLessThanEqual, Op::SLessThanEqual, Op::ULessThanEqual}, a, b);
}

Value select(const Value& condition, const Value& a, const Value& b) {
  if (!condition.shader) return condition.number.integer != 0 ? a : b;
  const Values x = unified({a, b});
  return condition.shader->emit(Op::Select, x[0].type, {condition.id, x[0].id, x[1].id});
}

Value min(const Value& a, const Value& b) { return extended({Glsl::NMin, Glsl::SMin, Glsl::UMin}, {a, b}); }
Value max(const Value& a, const Value& b) { return extended({Glsl::NMax, Glsl::SMax, Glsl::UMax}, {a, b}); }

Value multiply_add(const Value& a, const Value& b, const Value& c) {
  const Value result = extended({Glsl::Fma, Glsl::Fma}, {a, b, c});
  result.shader->forbid_contraction(result);
  return result;
}

Value is_nan(const Value& x) { return x.shader->emit(Op::IsNan, DType::boolean, {x.id}); }
Value glsl(Glsl function, const Value& x) { return extended({function, function}, {x}); }
Value bit_count(const Value& word) { return word.shader->emit(Op::BitCount, word.type, {word.id}); }

Value dot_of_bytes(const Value& signed_bytes, const Value& unsigned_bytes) {
  Shader& shader = *signed_bytes.shader;
  shader.module.require(spirv::Capability::DotProduct);
  shader.module.require(spirv::Capability::DotProductInput4x8BitPacked);
  return shader.emit(Op::SUDot, DType::i32, {signed_bytes.id, unsigned_bytes.id, spirv::PackedVectorFormat4x8Bit});
}

Value convert(const Value& x, DType to) {
  Shader& shader = *x.shader;
  if (x.type == to) return x;
  if (to == DType::boolean) return x != 0;
  if (x.type == DType::boolean) return select(x, shader.number(1, to), 0);
  if (is_float(to))
    return shader.emit(Forms<Op>{Op::FConvert, Op::ConvertSToF, Op::ConvertUToF}.of(x.type), to, {x.id});
  if (is_float(x.type)) return shader.emit(is_signed_integer(to) ? Op::ConvertFToS : Op::ConvertFToU, to, {x.id});
  if (size_of(x.type) == size_of(to)) return {shader, x.id, to};
  return shader.emit(is_signed_integer(x.type) ? Op::SConvert : Op::UConvert, to, {x.id});
}

Value typed(Shader& shader, const Value& x, DType type) {
  return x.shader ? convert(x, type) : shader.constant(ferrule::convert(x.number, x.type, type), type);
}

Value bitcast(const Value& x, DType to) {
  if (is_float(x.type) == is_float(to)) return {*x.shader, x.id, to};
  return x.shader->emit(Op::Bitcast, to, {x.id});
}

Values unpack_halves(const Value& word) {
  Shader& shader = *word.shader;
  const spirv::Id pair = shader.emit(Op::ExtInst, shader.type_of(DType::f32, 2),
                                     {shader.glsl_set(), static_cast<spirv::Word>(Glsl::UnpackHalf2x16), word.id});
  return shader.components(pair, DType::f32, 2);
}

Value pack_halves(const Value& low, const Value& high, DType half) {
  Shader& shader = *low.shader;
  if (half == DType::f16) shader.module.require(spirv::Capability::RoundingModeRTE);
  const spirv::Id halves = shader.emit(Op::FConvert, shader.type_of(half, 2), {shader.vector_of({low, high})});
  return shader.emit(Op::Bitcast, DType::u32, {halves});
}

Values to_words(const Value& x) {
  if (x.type == DType::boolean) return {convert(x, DType::u32)};
  if (words_in(x.type) == 1) return {bitcast(x, DType::u32)};
  Shader& shader = *x.shader;
  return shader.components(shader.emit(Op::Bitcast, shader.type_of(DType::u32, 2), {x.id}), DType::u32, 2);
}

Value from_words(std::span<const Value> words, DType type) {
  if (type == DType::boolean) return words[0] != 0;
  if (words_in(type) == 1) return bitcast(words[0], type);
  Shader& shader = *words[0].shader;
  return shader.emit(Op::Bitcast, type, {shader.vector_of({words[0], words[1]})});
}

}  // namespace ferrule::vulkan
