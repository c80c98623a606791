// Single elements of any type, for the compiler's own use. Generated code never calls these.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "ferrule/tensor.hpp"

namespace ferrule {

using Int = std::int64_t;
using Ints = std::vector<Int>;

bool is_float(DType dtype);
bool is_signed_integer(DType dtype);
bool is_unsigned_integer(DType dtype);
inline bool is_integer(DType dtype) { return is_signed_integer(dtype) || is_unsigned_integer(dtype); }
inline bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
/// The 8-bit and smaller floats, and integers below a byte. They are moved and cast, never computed in.
inline bool is_storage_only(DType dtype) { return dtype >= DType::f8e4m3; }
int bits_of(DType dtype);

/// The layout of a float of at most 16 bits.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  int largest_code;   ///< Of the largest finite value.
  int nan_code;       ///< -1 if there is none.
  int infinity_code;  ///< -1 if there is none.

  int sign_bit() const { return 1 << (exponent_bits + mantissa_bits); }
  bool has_negative_zero() const { return nan_code != sign_bit(); }
};
FloatFormat format_of(DType dtype);

/// One element. Its type, known from context, says which member counts. A u64 keeps its bits in `integer`.
struct Number {
  double real = 0;
  Int integer = 0;
};

Number load_element(DType dtype, const void* data, Int position);
/// Rounds floats to nearest even, and wraps integers.
void store_element(DType dtype, void* data, Int position, Number value);
inline Number element(const Tensor& tensor, Int position) {
  return load_element(tensor.dtype(), tensor.data(), position);
}

/// A float becomes an integer by dropping its fraction. The result is exactly representable in `to`.
Number convert(Number value, DType from, DType to);
inline Number number_of(double value, DType dtype) { return convert({.real = value}, DType::f64, dtype); }
inline double to_double(Number value, DType dtype) { return convert(value, dtype, DType::f64).real; }
/// The ends of a type's range. They are infinite for floats.
Number lowest_of(DType dtype);
Number highest_of(DType dtype);

Tensor scalar_tensor(DType dtype, Number value);
/// A host tensor's elements, in memory of their own.
Tensor copy_of(const Tensor& tensor);
Tensor zeroed_tensor(DType dtype, const Ints& shape);
/// `values` must fill `shape`.
Tensor i64_tensor(const Ints& values, const Ints& shape);
/// A host tensor's memory, to write, hash or compare.
inline std::string_view raw_bytes(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), tensor.bytes()};
}

}  // namespace ferrule
