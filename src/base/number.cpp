#include "base/number.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/check.hpp"

namespace ferrule {
namespace {

enum class Family : std::uint8_t { boolean, signed_integer, unsigned_integer, floating };

struct TypeRow {
  std::string_view name;
  Family family;
  int bits;
};

using enum Family;
constexpr std::array<TypeRow, 23> type_rows{{
    {"bool", boolean, 1},          {"i8", signed_integer, 8},     {"i16", signed_integer, 16},
    {"i32", signed_integer, 32},   {"i64", signed_integer, 64},   {"u8", unsigned_integer, 8},
    {"u16", unsigned_integer, 16}, {"u32", unsigned_integer, 32}, {"u64", unsigned_integer, 64},
    {"f16", floating, 16},         {"bf16", floating, 16},        {"f32", floating, 32},
    {"f64", floating, 64},         {"f8e4m3", floating, 8},       {"f8e4m3fnuz", floating, 8},
    {"f8e5m2", floating, 8},       {"f8e5m2fnuz", floating, 8},   {"f8e8m0", floating, 8},
    {"f4e2m1", floating, 4},       {"i4", signed_integer, 4},     {"u4", unsigned_integer, 4},
    {"i2", signed_integer, 2},     {"u2", unsigned_integer, 2},
}};

const TypeRow& row_of(DType dtype) { return type_rows.at(static_cast<std::size_t>(dtype)); }

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

double decode(DType dtype, int code) {
  if (dtype == DType::f8e8m0) return code == 255 ? nan : std::ldexp(1.0, code - 127);
  const FloatFormat format = format_of(dtype);
  if (code == format.nan_code) return nan;
  const int magnitude = code & (format.sign_bit() - 1);
  const double sign = (code & format.sign_bit()) != 0 ? -1 : 1;
  if (magnitude > format.largest_code) return magnitude == format.infinity_code ? sign * infinity : nan;
  const int one = 1 << format.mantissa_bits;
  const int exponent = magnitude / one;
  const int mantissa = magnitude % one + (exponent > 0 ? one : 0);
  return sign * std::ldexp(mantissa, std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

int encode(DType dtype, double value) {
  if (dtype == DType::f8e8m0) return value > 0 ? std::clamp(std::ilogb(value * 4 / 3), -127, 128) + 127 : 255;
  const FloatFormat format = format_of(dtype);
  if (std::isnan(value)) return format.nan_code >= 0 ? format.nan_code : format.sign_bit();
  const int sign = std::signbit(value) ? format.sign_bit() : 0;
  const double magnitude = std::min(std::abs(value), 0x1p200);
  const int exponent = std::max(std::ilogb(magnitude), 1 - format.bias);
  // A mantissa that rounds up to the next power of two carries into the exponent by itself.
  const int code = ((exponent + format.bias - 1) << format.mantissa_bits) +
                   static_cast<int>(std::nearbyint(std::ldexp(magnitude, format.mantissa_bits - exponent)));
  if (code <= format.largest_code) return code == 0 && !format.has_negative_zero() ? 0 : sign | code;
  if (format.infinity_code >= 0) return sign | format.infinity_code;
  return sign | (format.nan_code >= 0 ? format.nan_code : format.largest_code);
}

Int wrap(DType dtype, Int value) {
  const int unused = 64 - bits_of(dtype);
  const std::uint64_t shifted = static_cast<std::uint64_t>(value) << unused;
  return is_signed_integer(dtype) ? static_cast<Int>(shifted) >> unused : static_cast<Int>(shifted >> unused);
}

}  // namespace

std::string_view name_of(DType dtype) { return row_of(dtype).name; }
std::size_t size_of(DType dtype) { return (row_of(dtype).bits + 7) / 8; }
int bits_of(DType dtype) { return row_of(dtype).bits; }
bool is_float(DType dtype) { return row_of(dtype).family == floating; }
bool is_signed_integer(DType dtype) { return row_of(dtype).family == signed_integer; }
bool is_unsigned_integer(DType dtype) { return row_of(dtype).family == unsigned_integer; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(type_rows, name, &TypeRow::name);
  if (found == type_rows.end()) return std::nullopt;
  return static_cast<DType>(found - type_rows.begin());
}

FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return {5, 10, 15, 0x7bff, 0x7e00, 0x7c00};
    case DType::bf16: return {8, 7, 127, 0x7f7f, 0x7fc0, 0x7f80};
    case DType::f8e4m3: return {4, 3, 7, 0x7e, 0x7f, -1};
    case DType::f8e4m3fnuz: return {4, 3, 8, 0x7f, 0x80, -1};
    case DType::f8e5m2: return {5, 2, 15, 0x7b, 0x7e, 0x7c};
    case DType::f8e5m2fnuz: return {5, 2, 16, 0x7f, 0x80, -1};
    case DType::f4e2m1: return {2, 1, 1, 0x7, -1, -1};
    default: internal_error("not a small float");
  }
}

Number load_element(DType dtype, const void* data, Int position) {
  const std::size_t size = size_of(dtype);
  std::uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const std::byte*>(data) + position * size, size);
  if (dtype == DType::f32) return {.real = std::bit_cast<float>(static_cast<std::uint32_t>(bits))};
  if (dtype == DType::f64) return {.real = std::bit_cast<double>(bits)};
  if (dtype == DType::boolean) return {.integer = bits != 0};
  if (is_float(dtype)) return {.real = decode(dtype, static_cast<int>(bits))};
  return {.integer = wrap(dtype, static_cast<Int>(bits))};
}

void store_element(DType dtype, void* data, Int position, Number value) {
  std::uint64_t bits = 0;
  if (dtype == DType::f32) {
    bits = std::bit_cast<std::uint32_t>(static_cast<float>(value.real));
  } else if (dtype == DType::f64) {
    bits = std::bit_cast<std::uint64_t>(value.real);
  } else if (is_float(dtype)) {
    bits = encode(dtype, value.real);
  } else {
    bits = static_cast<std::uint64_t>(value.integer) & (~std::uint64_t{0} >> (64 - bits_of(dtype)));
  }
  std::memcpy(static_cast<std::byte*>(data) + position * size_of(dtype), &bits, size_of(dtype));
}

Number convert(Number value, DType from, DType to) {
  if (to == DType::boolean) return {.integer = is_float(from) ? value.real != 0 : value.integer != 0};
  if (is_float(to)) {
    if (from == DType::u64) {
      value.real = static_cast<double>(static_cast<std::uint64_t>(value.integer));
    } else if (!is_float(from)) {
      value.real = static_cast<double>(value.integer);
    }
    std::uint64_t bits = 0;
    store_element(to, &bits, 0, value);
    return load_element(to, &bits, 0);
  }
  if (!is_float(from)) return {.integer = wrap(to, value.integer)};
  if (to == DType::u64 && value.real >= 0x1p63 && value.real < 0x1p64) {
    return {.integer = static_cast<Int>(static_cast<std::uint64_t>(value.real))};
  }
  if (std::abs(value.real) < 0x1p63) return {.integer = wrap(to, static_cast<Int>(value.real))};
  return value.real > 0 ? highest_of(to) : lowest_of(to);
}

Number lowest_of(DType dtype) {
  if (is_float(dtype)) return {.real = -infinity};
  return {.integer = is_signed_integer(dtype) ? std::numeric_limits<Int>::min() >> (64 - bits_of(dtype)) : 0};
}

Number highest_of(DType dtype) {
  if (is_float(dtype)) return {.real = infinity};
  return {.integer = wrap(dtype, ~lowest_of(dtype).integer)};
}

Tensor copy_of(const Tensor& tensor) {
  Tensor copy(tensor.dtype(), tensor.shape());
  if (copy.bytes() > 0) std::memcpy(copy.data(), tensor.data(), copy.bytes());
  return copy;
}

Tensor zeroed_tensor(DType dtype, const Ints& shape) {
  Tensor zeros(dtype, shape);
  std::memset(zeros.data(), 0, zeros.bytes());
  return zeros;
}

Tensor i64_tensor(const Ints& values, const Ints& shape) {
  Tensor tensor(DType::i64, shape);
  std::ranges::copy(values, tensor.values<Int>().begin());
  return tensor;
}

Tensor scalar_tensor(DType dtype, Number value) {
  Tensor tensor(dtype, {});
  store_element(dtype, tensor.data(), 0, value);
  return tensor;
}

}  // namespace ferrule
