// Elementwise kernels whose result has a few channels innermost, as an image has on its way into a network.
//
// So few cannot fill the lanes, so the pixels do. Each channel is computed as a vector of its own, and those are
// shuffled into one run of memory.
#include <numeric>

#include "codegen/cpu/schedules.hpp"
#include "graph/graph.hpp"

namespace ferrule::cpu {
namespace {

constexpr Int max_channels = 4;
constexpr Int groups_per_task = 64;

}  // namespace

std::optional<Schedule> schedule_interleaved(const lir::Kernel& kernel, const Target& target) {
  const int pixel_axis = kernel.axes() - 2;
  if (!kernel.is<lir::Elementwise>() || pixel_axis < 0 || !kernel.has_one_plain_store()) return {};
  const Int channels = kernel.extents.back().constant().value_or(0);
  const Expr channel = kernel.coordinate(pixel_axis + 1);
  const Expr pixels = kernel.extents[pixel_axis];
  const Expr offset = kernel.only_store().access.offset;
  if (channels < 2 || channels > max_channels || sym::estimate(pixels) < target.lanes ||
      sym::stride_along(offset, channel) != 1 || sym::stride_along(offset, kernel.coordinate(pixel_axis)) != channels) {
    return std::nullopt;
  }

  const int lanes = target.lanes;
  std::vector<lir::Vectorized> bodies;
  for (Int i = 0; i < channels; ++i)
    bodies.push_back(lir::vectorize(substituted(kernel, sym::replacing(channel, i)), pixel_axis, lanes));
  std::vector<int> both(static_cast<std::size_t>(2 * lanes));
  std::iota(both.begin(), both.end(), 0);
  std::vector<int> mixed;
  std::vector<int> pixel_of;
  for (int i = 0; i < lanes * channels; ++i) {
    pixel_of.push_back(i / static_cast<int>(channels));
    mixed.push_back(i % static_cast<int>(channels) * lanes + pixel_of.back());
  }

  Function f(target);
  const Expr groups = bodies[0].kernel.extents[pixel_axis];
  const Exprs task_extents =
      ir::joined(ir::part(kernel.extents, 0, pixel_axis), {sym::ceil_div(groups, groups_per_task)});
  const auto compute = [&](BodyEmitter& group, const Operand&) {
    Operands vectors;
    for (const lir::Vectorized& body : bodies)
      vectors.push_back(group.for_body(body).stored_lanes(body.kernel.only_store()));
    vectors.resize(max_channels, vectors.back());
    const Operand first_two = f.shuffle(vectors[0], vectors[1], both);
    const Operand run = f.shuffle(first_two, f.shuffle(vectors[2], vectors[3], both), mixed);
    const Operand to = group.address(bodies[0].kernel.only_store().access);
    if (!group.mask()) return f.store(run, to);
    f.masked_store(run, to, f.shuffle(*group.mask(), *group.mask(), pixel_of));
  };
  f.loop(f.begin, f.end, 1, [&](const Operand& task) {
    BodyEmitter sizes(f, bodies[0], lanes);
    const Operands position = split_task(f, sizes, task, task_extents);
    const Operand first = f.mul(position.back(), groups_per_task);
    const Operand limit = f.min(f.add(first, groups_per_task), sizes.index(groups));
    const BodyEmitter outside = sizes.with(ir::coordinates_of(std::span(kernel.extents).first(pixel_axis)), position);
    for_each_group(f, outside, bodies[0].group, pixels, lanes, first, limit, compute);
  });
  return Schedule{.llvm_ir = f.text(),
                  .tasks = sym::product(task_extents),
                  .cycles_per_task = sym::min(groups, groups_per_task) * (channels * (std::ssize(kernel.body) + 4))};
}

}  // namespace ferrule::cpu
