#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "ferrule/export.hpp"

namespace ferrule {

/// Element types. Those narrower than a byte take one byte each, in its low bits, as in `ml_dtypes`.
enum class DType : std::uint8_t {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  f8e4m3,
  f8e4m3fnuz,
  f8e5m2,
  f8e5m2fnuz,
  f8e8m0,
  f4e2m1,
  i4,
  u4,
  i2,
  u2,
};

/// "bool", "i64", "f32" and so on.
FERRULE_API std::string_view name_of(DType dtype);
FERRULE_API std::optional<DType> dtype_named(std::string_view name);
/// Bytes per element.
FERRULE_API std::size_t size_of(DType dtype);

}  // namespace ferrule
