// Tensors whose elements lie at any strides, counted in elements from `data()`.
#pragma once

#include <span>

#include "ferrule/model.hpp"

namespace ferrule::python {

bool is_dense(const Tensor& tensor, std::span<const std::int64_t> strides);
/// Copies on the tensor's own device, with a kernel that is compiled once for each type and rank.
Tensor dense_copy(const Tensor& tensor, std::span<const std::int64_t> strides, const RunOptions& options);

}  // namespace ferrule::python
