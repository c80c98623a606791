#include "runtime/profile.hpp"

#include <array>

#include "base/lists.hpp"

namespace ferrule::runtime {

std::pair<Exprs, Exprs> sizes_shown(const Kernel& kernel) {
  constexpr std::array<std::string_view, 5> algorithms{"sort", "compact", "suppress", "fft", "forest"};
  Exprs shape = part(kernel.extents, 0, kernel.outer_axes);
  Exprs depth = part(kernel.extents, kernel.outer_axes, std::ssize(kernel.extents));
  if (shape.empty() || depth.empty()) return {shape, depth};
  // An algorithm's last outer axis only counts its results, and the sizes after its rows' length are its settings.
  if (std::ranges::count(algorithms, kernel.kind) > 0) return {part(shape, 0, std::ssize(shape) - 1), {depth.front()}};
  // Of Winograd's inner axes, all but the channels walk a tile.
  return {shape, kernel.kind == "winograd" ? Exprs{depth.back()} : depth};
}

KernelInfo info_of(const Program& program, const Launch& launch) {
  return {program.kernels[launch.kernel].kind, launch.sources};
}

void for_each_reported(const Program& program, const std::function<void(const KernelInfo&, const Launch*)>& visit) {
  const Overloaded report{
      [&](const Block& block) {
        for (const Launch& launch : block.launches) visit(info_of(program, launch), &launch);
      },
      [](const Copy&) {},
      [&](const auto& host_step) { visit(host_step_info(host_step.source), nullptr); },
  };
  for_each_step(program.steps, [&](const Step& step) { std::visit(report, step.action); });
}

KernelProfile profile_of(const Program& program, const Dispatch& dispatch, const Sizes& sizes,
                         const std::function<Limits(DType)>& limits) {
  const Kernel& kernel = program.kernels[dispatch.launch->kernel];
  const auto value_of = [&](const Expr& e) { return static_cast<double>(evaluate_for(e, dispatch.scalars)); };
  KernelProfile profile{.kernel = info_of(program, *dispatch.launch), .flops = 2 * value_of(kernel.multiplications)};
  profile.code = dispatch.launch->kernel;
  const auto [shape, depth] = sizes_shown(kernel);
  for (const Expr& size : shape) profile.shape.push_back(evaluate_for(size, dispatch.scalars));
  for (const Expr& size : depth) profile.depth.push_back(evaluate_for(size, dispatch.scalars));
  // A kernel that is not a product may touch little of a buffer: a row of a table, or a position in a cache.
  double positions = 1;
  for (const Expr& extent : kernel.extents) positions *= value_of(extent);
  for (std::size_t i = 0; const auto& [loads, stores] : kernel.uses) {
    const Buffer& buffer = program.buffers[dispatch.launch->buffers[i++]];
    const double elements = std::min(static_cast<double>(sizes.of(buffer.elements)), positions * (loads + stores));
    profile.bytes += elements * static_cast<double>(size_of(buffer.dtype));
  }
  const Limits best = limits(kernel.multiplies);
  profile.peak_flops_per_second = best.flops_per_second;
  profile.peak_bytes_per_second = best.bytes_per_second;
  return profile;
}

}  // namespace ferrule::runtime
