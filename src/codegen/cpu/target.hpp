#pragma once

#include "base/number.hpp"
#include "runtime/processor.hpp"

namespace ferrule::cpu {

struct Target {
  runtime::Processor processor;
  int lanes = 0;  ///< Of f32 in a vector register.
  int registers = 0;
  bool has_bf16_dot = false;
  bool has_byte_dot = false;     ///< VNNI.
  bool has_matrix_unit = false;  ///< AMX, for bf16 and for bytes.

  bool has_mask_registers() const { return is_x86() && registers == 32; }
  bool is_x86() const { return processor.architecture == "x86_64"; }
};

/// "host", "aarch64", or an x86 processor that LLVM knows. Throws `OptionError` if that lacks AVX2 or FMA.
Target target_named(const std::string& name);
Target target_of(const runtime::Processor& processor);

}  // namespace ferrule::cpu
