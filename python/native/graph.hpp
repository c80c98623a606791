// How the builder's arguments cross into Python.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "ferrule/ops.hpp"

namespace ferrule::python {

/// Takes one of Ferrule's names, such as "bf16", or else whatever `numpy.dtype` does.
DType to_dtype(nb::handle dtype);

}  // namespace ferrule::python
