#pragma once

#include <string>

#include "base/number.hpp"

namespace ferrule::cpu {

struct Target {
  std::string name;
  std::string features;  ///< As LLVM spells them.
  int lanes = 0;         ///< Of f32 in a vector register.
  int registers = 0;
  bool has_bf16_dot = false;
  bool has_byte_dot = false;     ///< VNNI.
  bool has_matrix_unit = false;  ///< AMX, for bf16 and for bytes.
  bool runs_here = false;
};

/// "host", or a processor that LLVM knows. Throws `OptionError` unless it has at least AVX2 and FMA.
Target target_named(const std::string& name);

}  // namespace ferrule::cpu
