// What a device plugs into the compiler. `backends.cpp` has the list.
#pragma once

#include "ferrule/options.hpp"
#include "kernel/kernel.hpp"
#include "passes/traits.hpp"
#include "runtime/executor.hpp"

namespace ferrule::codegen {

using Codes = std::vector<std::shared_ptr<runtime::Code>>;

class Backend {
 public:
  virtual ~Backend() = default;

  virtual runtime::Target target() const = 0;
  virtual passes::Traits traits() const = 0;
  /// Whether a product's schedule can compute its left operand.
  virtual bool takes_prologue(const lir::Kernel& /*product*/) const { return false; }
  /// Compiles the kernels without loading them, and gives their source.
  virtual std::string source_of(std::span<const lir::Kernel> kernels) = 0;
  /// CPU functions are loaded if they can run here.
  virtual Codes generate(std::span<const lir::Kernel> kernels) = 0;
};

/// For the options' device and target. Throws `OptionError` for options that the device cannot honour.
std::unique_ptr<Backend> make_backend(const CompileOptions& options);
/// Of a typical GPU, for a CPU that is told to fuse as one would.
passes::Traits traits_of(FusionTarget gpu);

/// Gives a program's kernels code of their own, in the form that an artifact holds.
void prepare_to_save(runtime::Program& program, const CompileOptions& options);

/// Measured once in a process, for products whose left operand has this type. The device must be in use.
runtime::Limits limits_of(const runtime::Target& target, int device_index, int threads, DType lhs);

inline DType storage_for(Precision precision) {
  if (precision == Precision::f16) return DType::f16;
  return precision == Precision::bf16 ? DType::bf16 : DType::f32;
}

}  // namespace ferrule::codegen
