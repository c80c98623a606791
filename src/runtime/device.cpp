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

}  // namespace ferrule::runtime
