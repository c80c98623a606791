#include "runtime/tensors.hpp"

#include <map>

namespace ferrule::runtime {

Tensor transfer(const Tensor& tensor, Device to, Stream stream) {
  if (tensor.device() == to) return tensor;
  const Driver& driver = driver_for(to);
  const Driver::Use use(driver);
  const Memory memory = driver.allocate(tensor.bytes());
  Tensor copy(tensor.dtype(), tensor.shape(), memory.get(), memory, to);
  copy_elements(tensor, copy, stream);
  return copy;
}

void copy_elements(const Tensor& from, const Tensor& to, Stream stream) {
  ensure(from.bytes() == to.bytes(), "a copy would change a tensor's size");
  const Driver& driver = driver_for(to.device() == Device() ? from.device() : to.device());
  const Driver::Use use(driver);
  if (from.data() != to.data()) driver.copy(to.data(), from.data(), {to.bytes()}, stream);
  driver.wait(stream);
}

void move_together(const std::vector<Tensor*>& tensors, Device to) {
  if (to == Device()) return;
  // Enough for any access that a GPU makes.
  constexpr std::size_t alignment = 256;
  std::map<std::pair<const void*, std::size_t>, std::size_t> offsets;
  std::size_t end = 0;
  for (const Tensor* tensor : tensors) {
    if (offsets.emplace(std::pair(tensor->data(), tensor->bytes()), end).second)
      end += round_up(tensor->bytes(), alignment);
  }
  const Driver& driver = driver_for(to);
  const Driver::Use use(driver);
  const Memory memory = driver.allocate(end);
  auto* start = static_cast<std::byte*>(memory.get());
  for (const auto& [source, offset] : offsets) driver.copy(start + offset, source.first, {source.second}, nullptr);
  driver.wait(nullptr);
  for (Tensor* tensor : tensors) {
    std::byte* const data = start + offsets.at({tensor->data(), tensor->bytes()});
    *tensor = Tensor(tensor->dtype(), tensor->shape(), data, memory, to);
  }
}

}  // namespace ferrule::runtime
