// What a back end provides so that it can use the formulas in this folder.
#pragma once

#include <initializer_list>

#include "base/number.hpp"

namespace ferrule::math {

enum class Op : std::uint8_t {
  // clang-format off
  add, subtract, multiply, divide, negate, magnitude, square_root, truncate,
  less, greater, equal, select,
  bit_and, bit_or, bit_xor, shift_left, shift_right,
  convert, bitcast,
  // clang-format on
  multiply_add,             ///< a b + c, which may be rounded twice.
  cancelling_multiply_add,  ///< The same where c is nearly -a b, so that every bit of the product counts.
};

class Emitter;

/// One of an emitter's values, which may be a vector: a bool, f32, f64, i32 or i64.
struct Register {
  Emitter* emitter = nullptr;
  int id = 0;
  DType type = DType::f64;

  /// An operation whose result has this type.
  Register with(Op op, const Register& other) const;
  Register with(Op op, Int whole) const;
  Register as(Op conversion, DType to) const;
};

class Emitter {
 public:
  virtual ~Emitter() = default;
  virtual Register constant(Number number, DType type) = 0;
  virtual Register emit(Op op, DType type, std::initializer_list<Register> operands) = 0;
  /// Whether a formula for f32 may take steps in f64.
  virtual bool has_fast_f64() const = 0;
};

inline Register Register::with(Op op, const Register& other) const { return emitter->emit(op, type, {*this, other}); }
inline Register Register::with(Op op, Int whole) const { return with(op, emitter->constant({.integer = whole}, type)); }
inline Register Register::as(Op conversion, DType to) const { return emitter->emit(conversion, to, {*this}); }

}  // namespace ferrule::math
