#include "codegen/cuda/regions.hpp"

#include <bit>

namespace ferrule::cuda {

using lir::Region;

Schedule schedule_region(const Region& region) {
  constexpr int threads = 256;
  return {.source = R"(#include "prelude.cuh"
#include "region.cuh"
extern "C" __global__ void kernel(const __grid_constant__ Region region) {
  wait_for_previous_kernel();
  interpret(region, blockIdx.x * i64(blockDim.x) + threadIdx.x);
}
)",
          .blocks = sym::ceil_div(sym::product(region.extents), threads),
          .threads = threads};
}

void describe_region(Ints& arguments, const Region& region, std::span<const Int> sizes) {
  const auto append = [&](Exprs list, std::size_t length, Expr filler) {
    list.resize(length, filler);
    for (const Expr& e : list) arguments.push_back(runtime::evaluate_for(e, sizes));
  };
  const auto append_operand = [&](const Region::Operand& operand) {
    arguments.insert(arguments.end(), {operand.buffer, std::bit_cast<std::uint32_t>(operand.number)});
    append(operand.strides, Region::max_axes, 0);
  };
  arguments.resize(Region::max_inputs + 1);
  const Exprs words = words_of(region);
  for (std::size_t i = 0; i < words.size(); i += 2) {
    arguments.push_back(static_cast<std::uint32_t>(runtime::evaluate_for(words[i], sizes)) |
                        runtime::evaluate_for(words[i + 1], sizes) << 32);
  }
  arguments.insert(arguments.end(), {std::ssize(region.steps), std::ssize(region.inputs), std::ssize(region.extents),
                                     region.output.offset});
  append(region.extents, Region::max_axes, 1);
  append_operand(region.output);
  for (std::size_t i = 0; i < Region::max_inputs; ++i)
    append_operand(i < region.inputs.size() ? region.inputs[i] : Region::Operand{});
}

}  // namespace ferrule::cuda
