#include "runtime/device.hpp"

namespace ferrule::runtime {

Tensor Driver::tensor_on(Stream stream, DType dtype, const Ints& shape) const {
  const Memory memory = allocate_on(stream, Tensor(dtype, shape, nullptr).bytes());
  return {dtype, shape, memory.get(), memory, device};
}

Memory Driver::reallocate(Stream stream, Memory old, std::size_t kept_bytes, std::size_t bytes) const {
  Memory memory = allocate_on(stream, bytes);
  copy(memory.get(), old.get(), {kept_bytes}, stream);
  return memory;
}

std::string name_of(Device::Kind kind) { return device_kind_names().at(static_cast<std::size_t>(kind)); }

std::string numbered_name_of(Device device) { return fmt::format("{}:{}", name_of(device.kind), device.index); }

void check_narrow_extents(const Program& program, const Dispatch& dispatch) {
  const auto is_too_long = [&](Expr extent) { return evaluate_for(extent, dispatch.scalars) > INT32_MAX / 2; };
  if (std::ranges::none_of(program.kernels[dispatch.launch->kernel].extents, is_too_long)) return;
  fail<InputError>("{}: on a GPU, a product may have at most 2^30 rows, columns or terms",
                   dispatch.launch->sources.front());
}

}  // namespace ferrule::runtime
