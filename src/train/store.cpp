#include "train/store.hpp"

namespace ferrule::train {
namespace {

// Enough for any access that a CPU or a GPU makes.
constexpr Int part_alignment = 256;
// A GPU sums a slab's squares in pieces of so many elements. Padding the last piece would make it store the squares.
constexpr Int slab_granule = 4096;

Tensor zeros_on(Device device, DType dtype, const Ints& shape) {
  Tensor zeros = zeroed_tensor(dtype, shape);
  runtime::move_together({&zeros}, device);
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
  for (std::size_t i = 0; const ir::Port& port : ports) {
    parts[key(kind, port.name)] = {dtype, *ir::fixed_sizes(port.type.shape),
                                   static_cast<std::byte*>(slab.data()) + starts[i++], slab.owner(), device};
  }
  return slab;
}

void Store::zero(const Tensor& tensor) { copy_elements(zeroed_tensor(tensor.dtype(), tensor.shape()), tensor); }

void Snapshot::take(const Store& store, const std::vector<Tensor>& tensors, void* stream) {
  originals_ = tensors;
  std::erase_if(originals_, [](const Tensor& tensor) { return tensor.bytes() == 0; });
  for (const Tensor& tensor : originals_) {
    if (!copies_.contains(tensor.data()))
      copies_[tensor.data()] = zeros_on(store.device, tensor.dtype(), tensor.shape());
    copy_elements(tensor, copies_[tensor.data()], stream);
  }
}

void Snapshot::restore(void* stream) const {
  for (const Tensor& tensor : originals_) copy_elements(copies_.at(tensor.data()), tensor, stream);
}

}  // namespace ferrule::train
