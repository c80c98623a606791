// A shader's values, written as C++ expressions: each operator emits an instruction.
#pragma once

#include "base/number.hpp"
#include "codegen/vulkan/spirv.hpp"

namespace ferrule::vulkan {

class Shader;

/// A bool, or an integer or a float of 32 or 64 bits. A plain number converts to it, and takes the type of the value
/// that it meets. Where two types meet, the result is the wider, and signed unless both are unsigned.
struct Value {
  Value() = default;
  Value(Shader& owner, spirv::Id result, DType dtype) : shader(&owner), id(result), type(dtype) {}
  Value(std::integral auto whole) : type(DType::i64), number{.integer = static_cast<Int>(whole)} {}
  Value(double real) : type(DType::f64), number{.real = real} {}

  Shader* shader = nullptr;  ///< Null for a plain number.
  spirv::Id id = 0;
  DType type = DType::i64;
  Number number;
};
using Values = std::vector<Value>;

/// No float operation is ever fused with another: a value that is computed twice must come out the same.
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
/// Integers round towards zero. Floats are within 2.5 units in the last place.
Value operator/(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value operator-(const Value& a);

/// These serve booleans too.
Value operator&(const Value& a, const Value& b);
Value operator|(const Value& a, const Value& b);
Value operator^(const Value& a, const Value& b);
Value operator~(const Value& a);
inline Value operator!(const Value& a) { return ~a; }
/// By less than the width. The result has the type of `a`.
Value operator<<(const Value& a, const Value& bits);
Value operator>>(const Value& a, const Value& bits);

/// As in C: only `!=` holds for NaN.
Value operator==(const Value& a, const Value& b);
Value operator!=(const Value& a, const Value& b);
Value operator<(const Value& a, const Value& b);
Value operator<=(const Value& a, const Value& b);
inline Value operator>(const Value& a, const Value& b) { return b < a; }
inline Value operator>=(const Value& a, const Value& b) { return b <= a; }

Value select(const Value& condition, const Value& a, const Value& b);
/// Of a NaN and a number, these give the number.
Value min(const Value& a, const Value& b);
Value max(const Value& a, const Value& b);
/// a b + c, which a device may or may not round twice.
Value multiply_add(const Value& a, const Value& b, const Value& c);
Value is_nan(const Value& x);
Value glsl(spirv::Glsl function, const Value& x);
Value bit_count(const Value& word);
/// Of four signed bytes and four unsigned ones, each in a word.
Value dot_of_bytes(const Value& signed_bytes, const Value& unsigned_bytes);

/// As a cast in C.
Value convert(const Value& x, DType to);
/// The same, where `x` may be a plain number.
Value typed(Shader& shader, const Value& x, DType type);
Value bitcast(const Value& x, DType to);
/// The two f16 in a word.
Values unpack_halves(const Value& word);
/// For a type that the target has matrices of. To f16 it rounds to nearest even, and to bf16 as the device likes.
Value pack_halves(const Value& low, const Value& high, DType half);

/// As one or two u32, the low one first, and back.
Values to_words(const Value& x);
Value from_words(std::span<const Value> words, DType type);
inline int words_in(DType type) { return size_of(type) == 8 ? 2 : 1; }

}  // namespace ferrule::vulkan
