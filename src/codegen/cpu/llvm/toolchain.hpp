// The only door to LLVM: text in, objects out, and objects into memory.
#pragma once

#include <memory>
#include <string>

#include "codegen/cpu/target.hpp"

namespace ferrule::cpu {

std::string llvm_version();

/// Thread-safe.
std::string compile_to_object(const std::string& llvm_ir, const Target& target, int opt_level);

/// Code that stays mapped while this lives.
class Library {
 public:
  Library();
  ~Library();
  /// Loads an object, and gives the address of the function `name` in it.
  void* load(const std::string& object, const std::string& name);

 private:
  struct Jit;
  std::unique_ptr<Jit> jit_;
};

}  // namespace ferrule::cpu
