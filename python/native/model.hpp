// How the arguments and results of a run cross into Python.
#pragma once

#include "dlpack.hpp"

namespace ferrule::python {

/// From NumPy or through DLPack.
Tensor to_tensor(nb::handle name, nb::handle array, Stream& stream);
Feeds to_feeds(const nb::dict& arrays, Stream& stream);

nb::tuple profile_records(const std::vector<KernelProfile>& profile);
nb::tuple tensor_records(const std::vector<TensorInfo>& infos);

}  // namespace ferrule::python
