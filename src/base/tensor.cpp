#include "ferrule/tensor.hpp"

#include "base/check.hpp"
#include "base/memory.hpp"

namespace ferrule {
namespace {

void check_shape(DType dtype, const std::vector<std::int64_t>& shape) {
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) {
      fail<InputError>("no tensor can have the shape {}", shape);
    }
  }
}

}  // namespace

Tensor::Tensor(DType dtype, std::vector<std::int64_t> shape) : dtype_(dtype), shape_(std::move(shape)) {
  check_shape(dtype_, shape_);
  auto memory = allocate(bytes());
  data_ = memory.get();
  owner_ = std::move(memory);
}

Tensor::Tensor(DType dtype, std::vector<std::int64_t> shape, void* data, std::shared_ptr<const void> owner,
               Device device)
    : dtype_(dtype), device_(device), shape_(std::move(shape)), data_(data), owner_(std::move(owner)) {
  check_shape(dtype_, shape_);
}

std::int64_t Tensor::size() const {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape_) count *= extent;
  return count;
}

}  // namespace ferrule
