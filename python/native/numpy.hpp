// NumPy arrays as host tensors, and back. NumPy's own C API is used because it is the only way to reach the types of
// `ml_dtypes`, and the quickest.
#pragma once

#include <optional>
#include <span>

#include "bindings.hpp"
#include "ferrule/tensor.hpp"

namespace ferrule::python {

void import_numpy();

nb::handle to_numpy_dtype(DType dtype);
/// Takes whatever `numpy.dtype` does. Gives nothing for what names none of Ferrule's types.
std::optional<DType> from_numpy_dtype(nb::handle dtype);

/// An array or a NumPy scalar.
bool is_numpy(nb::handle object);
/// Shares the elements where they are dense, aligned and in the machine's byte order. Copies them otherwise.
Tensor from_numpy(nb::handle array);
/// Shares the elements. `strides` count elements; with none, the layout is dense.
nb::object to_numpy(Tensor tensor, std::span<const std::int64_t> strides = {});

}  // namespace ferrule::python
