#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ferrule/dtype.hpp"

namespace ferrule {

/// Where a tensor's elements live.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, vulkan };
  Kind kind = Kind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A dense, row-major array. Copies share the elements.
class FERRULE_API Tensor {
 public:
  Tensor() = default;
  /// Allocates uninitialised host memory, aligned to 64 bytes.
  Tensor(DType dtype, std::vector<std::int64_t> shape);
  /// Wraps existing memory, which `owner` keeps alive. With no owner, the caller does.
  Tensor(DType dtype, std::vector<std::int64_t> shape, void* data, std::shared_ptr<const void> owner = nullptr,
         Device device = {});

  DType dtype() const { return dtype_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  Device device() const { return device_; }
  void* data() const { return data_; }
  const std::shared_ptr<const void>& owner() const { return owner_; }
  /// The number of elements.
  std::int64_t size() const;
  std::size_t bytes() const { return static_cast<std::size_t>(size()) * size_of(dtype_); }

  /// The elements of a host tensor. `T` must be the C++ type of `dtype()`.
  template <class T>
  std::span<T> values() const {
    return {static_cast<T*>(data_), static_cast<std::size_t>(size())};
  }

 private:
  DType dtype_ = DType::f32;
  Device device_;
  std::vector<std::int64_t> shape_{0};
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
};

}  // namespace ferrule
