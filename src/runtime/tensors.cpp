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
  const Driver& driver = driver_for(to);
  struct Place {
    std::size_t allocation;
    std::size_t offset;
  };
  std::map<std::pair<const void*, std::size_t>, Place> places;
  std::vector<std::size_t> sizes{0};
  for (const Tensor* tensor : tensors) {
    const std::pair source(static_cast<const void*>(tensor->data()), tensor->bytes());
    if (places.contains(source)) continue;
    const std::size_t bytes = round_up(tensor->bytes(), alignment);
    if (sizes.back() > 0 && sizes.back() + bytes > driver.max_allocation_bytes) sizes.push_back(0);
    places.emplace(source, Place{sizes.size() - 1, sizes.back()});
    sizes.back() += bytes;
  }
  const Driver::Use use(driver);
  std::vector<Memory> allocations;
  for (const std::size_t bytes : sizes) allocations.push_back(driver.allocate(bytes));
  const auto address = [&](const Place& place) {
    return static_cast<std::byte*>(allocations[place.allocation].get()) + place.offset;
  };
  for (const auto& [source, place] : places) driver.copy(address(place), source.first, {source.second}, nullptr);
  driver.wait(nullptr);
  for (Tensor* tensor : tensors) {
    const Place& place = places.at({tensor->data(), tensor->bytes()});
    *tensor = Tensor(tensor->dtype(), tensor->shape(), address(place), allocations[place.allocation], to);
  }
}

}  // namespace ferrule::runtime
