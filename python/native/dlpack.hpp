// Arrays of other frameworks as tensors, and CUDA tensors as arrays for them. `ferrule/_dlpack.py` minds the streams.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>

#include "bindings.hpp"
#include "ferrule/tensor.hpp"

namespace ferrule::python {

/// A `CUstream`. Unless the caller chooses one, it is empty until the first CUDA input does.
using Stream = std::optional<std::uintptr_t>;

inline void* handle_of(Stream stream) { return std::bit_cast<void*>(stream.value_or(0)); }

/// Shares the elements where they are dense, and copies them otherwise. A CUDA result is ready on `stream`.
Tensor from_dlpack(nb::handle name, nb::handle array, Stream& stream);
/// A `ferrule.CudaArray` that shares the elements, which become ready on `stream`.
nb::object to_cuda_array(Tensor tensor, Stream stream);
void bind_device_tensor(nb::module_& module);

}  // namespace ferrule::python
