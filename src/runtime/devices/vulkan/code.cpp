#include "runtime/devices/vulkan/code.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <map>
#include <ranges>

#include "base/memory.hpp"
#include "runtime/format/archive.hpp"

namespace ferrule::vulkan {
namespace {

constexpr std::array part_counts{1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128};
constexpr Int max_scratch_bytes = 16 << 20;

Int cycles_of(const Choice& choice, Int all_steps, int cores) {
  constexpr Int bytes_per_cycle = 9;
  constexpr Int merge_latency = 2500;
  const Estimate& estimate = choice.schedule->estimate;
  const Int steps = ceil_div<Int>(all_steps, choice.parts);
  const Int per_core = ceil_div<Int>(choice.workgroups * choice.parts, cores);
  const Int work = steps * estimate.step_work + estimate.other_work / choice.parts;
  const Int latency = steps * estimate.step_latency + estimate.other_latency;
  const Int cycles = per_core * work + ceil_div<Int>(per_core, estimate.resident) * latency;
  if (choice.parts == 1) return cycles;
  return cycles + merge_latency + (per_core + choice.parts / 5) * choice.schedule->partial_bytes / bytes_per_cycle;
}

}  // namespace

bool MatrixShape::is_usable() const {
  return std::ranges::all_of(std::array{rows, columns, depth}, [](int side) { return side == 8 || side == 16; });
}

std::string Target::name() const {
  if (!matrices) return fmt::format("subgroup{}", subgroup_size);
  return fmt::format("subgroup{}-matrix{}x{}x{}{}", subgroup_size, matrices->rows, matrices->columns, matrices->depth,
                     multiplies_bf16 ? "-bf16" : "");
}

std::optional<Target> Target::named(const std::string& name) {
  Target target;
  MatrixShape shape{};
  std::sscanf(name.c_str(), "subgroup%3d-matrix%3dx%3dx%3d", &target.subgroup_size, &shape.rows, &shape.columns,
              &shape.depth);
  if (shape.is_usable()) target.matrices = shape;
  target.multiplies_bf16 = name.ends_with("-bf16");
  const int size = target.subgroup_size;
  const bool is_size = size >= min_subgroup_size && size <= max_subgroup_size && std::has_single_bit<unsigned>(size);
  return is_size && target.name() == name ? std::optional(target) : std::nullopt;
}

std::string Choice::name() const { return parts == 1 ? schedule->name : fmt::format("{}/{}", schedule->name, parts); }

std::vector<Choice> KernelCode::ranked(std::span<const Int> scalars, int cores) const {
  std::multimap<Int, Choice> by_cycles;
  for (const Schedule& schedule : schedules) {
    const Int workgroups = runtime::evaluate_for(schedule.workgroups, scalars);
    const Int steps = runtime::evaluate_for(schedule.estimate.steps, scalars);
    const Int most_parts = runtime::evaluate_for(schedule.most_parts, scalars);
    for (const Int parts : part_counts) {
      const Choice choice{&schedule, workgroups, parts};
      if (parts > 1 && (parts > most_parts || workgroups > max_split_workgroups / parts ||
                        choice.scratch_bytes() > max_scratch_bytes))
        break;
      by_cycles.emplace(cycles_of(choice, steps, cores), choice);
    }
  }
  const auto choices = std::views::values(by_cycles);
  return {choices.begin(), choices.end()};
}

void fields(runtime::Archive& archive, Estimate& x) {
  archive.fields(x.steps, x.step_work, x.step_latency, x.other_work, x.other_latency, x.resident);
}

void fields(runtime::Archive& archive, Schedule& x) {
  archive.fields(x.name, x.spirv, x.needs.f64, x.needs.i64_atomics, x.workgroups, x.most_parts, x.partial_bytes,
                 x.estimate);
}

void KernelCode::fields(runtime::Archive& archive) { archive.fields(schedules, subgroup_size, has_narrow_axes); }

}  // namespace ferrule::vulkan
