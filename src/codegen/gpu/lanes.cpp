#include "codegen/gpu/lanes.hpp"

#include <algorithm>

namespace ferrule::gpu {

using Kind = lir::Instruction::Kind;

int lanes_for(const lir::Kernel& kernel, std::optional<int> axis) {
  if (!axis) return 1;
  std::size_t narrowest = 8;
  for (const lir::Access& access : accesses_of(kernel))
    narrowest = std::min(narrowest, size_of(kernel.buffers[access.buffer]));
  int lanes = std::min(16 / static_cast<int>(narrowest), 8);
  while (kernel.extents[*axis].divisor() % lanes != 0) lanes /= 2;
  return lanes;
}

bool is_packed(const lir::Vectorized& body, int lanes, const lir::Access& access) {
  return lanes > 1 && body.stride_of(access.offset) == 1 && body.first_lane(access.offset).divisor() % lanes == 0 &&
         std::ranges::none_of(access.guards, [&](Expr guard) { return body.varies_in(guard); });
}

Expr terms_with(Expr e, Expr leaf) {
  Expr moving = 0;
  for (const sym::Term& term : e.terms()) moving += Expr::of(term).depends_on(leaf) ? Expr::of(term) : 0;
  return moving;
}

bool adds_product(const lir::Instruction& reduction, const lir::Instruction& term) {
  return reduction.op == Scalar::add && term.kind == Kind::scalar && term.op == Scalar::mul && is_float(term.dtype);
}

bool rounds_twice(const lir::Kernel& kernel, const lir::Store& store) {
  const lir::Instruction& last = kernel.body[store.value];
  return last.kind == Kind::scalar && last.op == Scalar::cast && is_half(last.dtype) &&
         last.dtype == kernel.buffers[store.access.buffer] && kernel.body[last.operands[0]].dtype == DType::f32;
}

}  // namespace ferrule::gpu
