// How each type lies in memory, and is held in a register.
#pragma once

#include "codegen/vulkan/shader.hpp"

namespace ferrule::vulkan {

/// Halves are held as f32, and narrow integers in 32 bits.
DType register_type(DType dtype);
/// The number as it is held.
Value literal(Shader& shader, Number number, DType dtype);
/// Drops the bits of an integer register that `dtype` lacks.
Value wrapped(const Value& x, DType dtype);

/// The first `count` elements of these words.
Values unpack(const Values& words, DType dtype, int count);
/// Floats round to nearest even.
Values pack(const Values& elements, DType dtype);
/// Of the f8e4m3 in the low byte of a word.
Value widen_float8(const Value& word);

inline int bytes_of(DType dtype, int count = 1) { return static_cast<int>(size_of(dtype)) * count; }

}  // namespace ferrule::vulkan
