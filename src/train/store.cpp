#include "train/store.hpp"

#include <cstring>

#include "codegen/cuda/gpu.hpp"

namespace ferrule::train {
namespace {

// Enough for any access that a CPU or a GPU makes.
constexpr Int part_alignment = 256;
// A GPU sums a slab's squares in pieces of so many elements. Padding the last piece would make it store the squares.
constexpr Int slab_granule = 4096;

Tensor zeros_on(Device device, DType dtype, const Ints& shape) {
  Tensor zeros = zeroed_tensor(dtype, shape);
  if (device != Device()) cuda::Gpu::at(device.index).move_here({&zeros});
  return zeros;
}

}  // namespace

Tensor Store::add_slab(std::string_view kind, std::span<const ir::Port> ports) {
  const DType dtype = ports.front().type.dtype;
  const auto width = static_cast<Int>(size_of(dtype));
  Ints starts{0};
  for (const ir::Port& port : ports)
    starts.push_back(starts.back() + *sym::round_up(sym::product(port.type.shape) * width, part_alignment).constant());
  const Tensor slab = zeros_on(device, dtype, {*sym::round_up(starts.back() / width, slab_granule).constant()});
  for (std::size_t i = 0; const auto& [name, type] : ports) {
    parts[key(kind, name)] = {dtype, *ir::fixed_sizes(type.shape), static_cast<std::byte*>(slab.data()) + starts[i++],
                              slab.owner(), device};
  }
  return slab;
}

void Store::copy(const Tensor& from, const Tensor& to, void* stream) const {
  ensure(from.bytes() == to.bytes(), "a copy would change a tensor's size");
  if (to.bytes() == 0 || from.data() == to.data()) return;
  if (device == Device()) {
    std::memcpy(to.data(), from.data(), to.bytes());
    return;
  }
  const cuda::Gpu::Use use(cuda::Gpu::at(device.index));
  cuda::driver().copy(to.data(), from.data(), to.bytes(), stream);
  cuda::driver().synchronize(stream);
}

void Store::zero(const Tensor& tensor) const { copy(zeroed_tensor(tensor.dtype(), tensor.shape()), tensor); }

Tensor Store::on_host(const Tensor& tensor, void* stream) const {
  return tensor.device() == Device() ? tensor : cuda::Gpu::at(tensor.device().index).transfer(tensor, {}, stream);
}

void Snapshot::take(const Store& store, const std::vector<Tensor>& tensors, void* stream) {
  originals_ = tensors;
  std::erase_if(originals_, [](const Tensor& tensor) { return tensor.bytes() == 0; });
  for (const Tensor& tensor : originals_) {
    if (!copies_.contains(tensor.data()))
      copies_[tensor.data()] = zeros_on(store.device, tensor.dtype(), tensor.shape());
    store.copy(tensor, copies_[tensor.data()], stream);
  }
}

void Snapshot::restore(const Store& store, void* stream) const {
  for (const Tensor& tensor : originals_) store.copy(copies_.at(tensor.data()), tensor, stream);
}

}  // namespace ferrule::train
