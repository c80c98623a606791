#include "runtime/backend.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ferrule::runtime {

KernelInfo describe_step(const lir::Program& program, const lir::Step& step) {
  return {std::string(name_of(program.kernels[step.kernel].kind)), step.sources};
}

KernelProfile describe_step(const lir::Program& program, const lir::Step& step, const ir::Sizes& sizes,
                            const LimitsFor& limits) {
  const lir::Kernel& kernel = program.kernels[step.kernel];
  const Exprs& extents = kernel.extents;
  KernelProfile profile{.kernel = describe_step(program, step)};
  const Expr multiplications =
      kernel.kind == lir::Kernel::Kind::contract ? sym::product(extents)
      : kernel.kind == lir::Kernel::Kind::attention
          ? extents[0] * extents[1] * extents[3] * std::accumulate(extents.begin() + 4, extents.end(), extents[2])
      : kernel.kind == lir::Kernel::Kind::winograd ? extents[0] * sym::product(std::span(extents).subspan(3))
                                                   : 0;
  profile.flops = 2 * static_cast<double>(evaluate_for(multiplications, sizes.of(step.sizes)));
  // A kernel that is not a product may touch little of a buffer: a row of a table, or a position in a cache.
  const auto positions = static_cast<double>(evaluate_for(sym::product(extents), sizes.of(step.sizes)));
  const std::vector<lir::Access> accesses = accesses_of(kernel);
  for (int slot = 0; slot < std::ssize(step.buffers); ++slot) {
    const lir::Buffer& buffer = program.buffers[step.buffers[slot]];
    const auto uses = static_cast<double>(std::max<Int>(std::ranges::count(accesses, slot, &lir::Access::buffer), 1));
    profile.bytes += std::min(static_cast<double>(sizes.of(buffer.elements)), positions * uses) *
                     static_cast<double>(size_of(buffer.dtype));
  }
  const Limits best = limits(kernel.streams.empty() ? DType::f32 : kernel.buffers[kernel.streams[0].buffer]);
  profile.peak_flops_per_second = best.flops_per_second;
  profile.peak_bytes_per_second = best.bytes_per_second;
  return profile;
}

Ints buffer_bytes_of(const lir::Program& program, const lir::Step& step, const ir::Sizes& sizes) {
  Ints bytes;
  for (const int number : step.buffers) bytes.push_back(sizes.of(program.buffers[number].bytes()));
  return bytes;
}

std::vector<Tensor> types_of(std::span<const Tensor> tensors) {
  std::vector<Tensor> types;
  for (const Tensor& tensor : tensors) types.emplace_back(tensor.dtype(), tensor.shape(), nullptr);
  return types;
}

Int evaluate_for(Expr e, std::span<const Int> parameters) {
  return sym::evaluate(e, [&](const sym::Atom& symbol) { return parameters[lir::parameter_number(symbol)]; });
}

bool writes_nothing(const lir::Kernel& kernel, std::span<const Int> parameters) {
  const auto is_empty = [&](Expr extent) { return evaluate_for(extent, parameters) == 0; };
  return std::ranges::any_of(std::span(kernel.extents).first(kernel.outer_axes), is_empty);
}

void raise_index_error(const lir::Program& program, lir::IndexError& error) {
  if (error.site_plus_one == 0) return;
  const auto [site_plus_one, index, extent] = std::exchange(error, {});
  const std::string& source = program.sites.at(site_plus_one - 1);
  fail<InputError>("{}{}index {} is out of range for an axis of size {}", source, source.empty() ? "" : ": ", index,
                   extent);
}

}  // namespace ferrule::runtime
