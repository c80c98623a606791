// What a device plugs into the compiler.
#pragma once

#include "ferrule/options.hpp"
#include "passes/traits.hpp"
#include "runtime/executable.hpp"
#include "runtime/plan.hpp"

namespace ferrule::runtime {

class Backend {
 public:
  virtual ~Backend() = default;

  /// A plan with nothing in it but what its code will need of a machine.
  virtual Plan empty_plan() const = 0;
  virtual passes::Traits traits() const = 0;
  /// Compiles the kernels without loading them, and gives their source.
  virtual std::string code(const lir::Program& program) = 0;
  /// All of a stretch but its constants. CPU functions are loaded if they can run here.
  virtual Stretch generate(lir::Program program) = 0;
};

struct Limits {
  double flops_per_second;
  double bytes_per_second;
};
/// Measures them for products whose left operand has this type.
using LimitsFor = std::function<Limits(DType lhs)>;

/// Fills in everything about a launch but its time.
KernelProfile describe_step(const lir::Program& program, const lir::Step& step, const ir::Sizes& sizes,
                            const LimitsFor& limits);
KernelInfo describe_step(const lir::Program& program, const lir::Step& step);

inline bool has_same_type(const Tensor& a, const Tensor& b) { return a.dtype() == b.dtype() && a.shape() == b.shape(); }
/// The tensors without their elements.
std::vector<Tensor> types_of(std::span<const Tensor> tensors);

/// The value of an expression over a kernel's parameters.
Int evaluate_for(Expr e, std::span<const Int> parameters);

bool writes_nothing(const lir::Kernel& kernel, std::span<const Int> parameters);

inline DType storage_for(Precision precision) {
  return precision == Precision::f16 ? DType::f16 : precision == Precision::bf16 ? DType::bf16 : DType::f32;
}

/// Throws `InputError` if a kernel has recorded one, and clears it.
void raise_index_error(const lir::Program& program, lir::IndexError& error);

Ints buffer_bytes_of(const lir::Program& program, const lir::Step& step, const ir::Sizes& sizes);

}  // namespace ferrule::runtime
