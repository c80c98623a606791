#include "runtime/devices/vulkan/code.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <numeric>

#include "runtime/format/archive.hpp"

namespace ferrule::vulkan {

bool MatrixShape::is_usable() const {
  return std::ranges::all_of(std::array{rows, columns, depth}, [](int side) { return side == 8 || side == 16; });
}

std::string Target::name() const {
  if (!matrices) return fmt::format("subgroup{}", subgroup_size);
  return fmt::format("subgroup{}-matrix{}x{}x{}", subgroup_size, matrices->rows, matrices->columns, matrices->depth);
}

std::optional<Target> Target::named(const std::string& name) {
  Target target;
  MatrixShape shape{};
  std::sscanf(name.c_str(), "subgroup%3d-matrix%3dx%3dx%3d", &target.subgroup_size, &shape.rows, &shape.columns,
              &shape.depth);
  if (shape.is_usable()) target.matrices = shape;
  const int size = target.subgroup_size;
  const bool is_size = size >= min_subgroup_size && size <= max_subgroup_size && std::has_single_bit<unsigned>(size);
  return is_size && target.name() == name ? std::optional(target) : std::nullopt;
}

std::vector<int> KernelCode::ranked(std::span<const Int> scalars, int cores) const {
  // So many workgroups share a core, and wait at the same time.
  constexpr Int resident = 4;
  std::vector<int> numbers(schedules.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::stable_sort(numbers, {}, [&](int number) {
    const Schedule& schedule = schedules[number];
    const Int per_core = (runtime::evaluate_for(schedule.workgroups, scalars) + cores - 1) / cores;
    return per_core * runtime::evaluate_for(schedule.busy_cycles, scalars) +
           (per_core + resident - 1) / resident * runtime::evaluate_for(schedule.waiting_cycles, scalars);
  });
  return numbers;
}

void fields(runtime::Archive& archive, Schedule& x) {
  archive.fields(x.name, x.spirv, x.needs.f64, x.needs.i64_atomics, x.workgroups, x.busy_cycles, x.waiting_cycles);
}

void KernelCode::fields(runtime::Archive& archive) { archive.fields(schedules, subgroup_size, has_narrow_axes); }

}  // namespace ferrule::vulkan
