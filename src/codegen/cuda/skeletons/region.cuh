// Interprets an encoded elementwise region, with a thread for each element. All threads take the same branches, and
// the words are kernel arguments, which the constant cache broadcasts.
//
// It needs only the prelude's types and conversions, so the tests also compile it for the CPU.
#pragma once

struct RegionOperand {
  i64 buffer;  // Negative for a number.
  i64 number_bits;
  i64 strides[6];
};

struct Region {
  f32* buffers[17];
  u32 words[150];
  i64 step_count, input_count, axes, output_offset;
  i64 extents[6];
  RegionOperand output, inputs[16];
};

DEVICE f32 activate(u32 which, f32 x) {
  switch (which) {
    case 0: return x * 0.5f * (erff(x * 0.70710678f) + 1);
    case 1: return x * (1 / (expf(-x * 1.59576912f * (x * x * 0.044715f + 1)) + 1));
    case 2: return x * (1 / (expf(-x) + 1));
    case 3: return maximum(x, 0.0f);
    case 4: return 1 / (expf(-x) + 1);
    case 5: return tanhf(x);
    case 6: return expf(x);
    case 7: return logf(x);
    case 8: return sqrtf(x);
    case 9: return 1 / sqrtf(x);
    case 10: return -x;
    case 11: return fabsf(x);
    case 12: return rintf(x);
    case 13: return sinf(x);
    case 14: return cosf(x);
    case 15: return tanf(x);
    default: return atanf(x);
  }
}

// The codes are those of `DType`.
DEVICE f32 round_through(u32 dtype, f32 x) {
  return dtype == 9 ? widen(narrow<f16>(x)) : dtype == 10 ? widen(narrow<bf16>(x)) : x;
}

DEVICE f32 combine(u32 which, f32 x, f32 y) {
  switch (which) {
    case 0: return x + y;
    case 1: return x - y;
    case 2: return x * y;
    case 3: return x / y;
    case 4: return maximum(x, y);
    case 5: return minimum(x, y);
    default: return powf(x, y);
  }
}

DEVICE bool compare(u32 which, f32 x, f32 y) {
  switch (which) {
    case 0: return x == y;
    case 1: return x != y;
    case 2: return x < y;
    case 3: return x <= y;
    case 4: return x > y;
    default: return x >= y;
  }
}

DEVICE void interpret(const Region& region, i64 element) {
  i64 position[6] = {};
  for (i64 axis = region.axes; axis-- > 0;) {
    const i64 rest = quotient(element, region.extents[axis]);
    position[axis] = element - rest * region.extents[axis];
    element = rest;
  }
  if (element != 0) return;
  const auto offset_in = [&](const RegionOperand& operand, bool is_resized) {
    i64 offset = 0;
    for (int axis = 0; axis < region.axes; ++axis)
      offset += operand.strides[axis] * (position[axis] >> (is_resized && axis >= 2));
    return offset;
  };

  f32 values[16 + 32];
  for (u32 i = 0; i < region.input_count; ++i) {
    const RegionOperand& input = region.inputs[i];
    const bool is_resized = region.words[144] == 1 && region.words[149] == i;
    values[i] = input.buffer < 0 ? bit_cast<f32>(u32(input.number_bits))
                                 : region.buffers[input.buffer][region.words[i] + offset_in(input, is_resized)];
  }
  const auto value_of = [&](u32 operand) { return values[operand >> 31 != 0 ? 16 + (operand & 31) : operand]; };
  for (int i = 0; i < region.step_count; ++i) {
    const u32* step = region.words + 16 + 4 * i;
    const u32 sub = step[1];
    const f32 x = value_of(step[2]);
    const f32 y = value_of(step[3]);
    switch (step[0]) {
      case 0: values[16 + i] = activate(sub, x); break;
      case 1: values[16 + i] = round_through(sub, x); break;
      case 2: values[16 + i] = combine(sub, x, y); break;
      case 3: values[16 + i] = compare(sub, x, y) ? 1 : 0; break;
      default: values[16 + i] = value_of(sub) != 0 ? x : y;
    }
  }
  region.buffers[region.output.buffer][region.output_offset + offset_in(region.output, false)] =
      values[15 + region.step_count];
}
