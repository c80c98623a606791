// NumPy's .npy format.
#pragma once

#include <filesystem>

#include "ferrule/tensor.hpp"

namespace ferrule::cli {

/// NumPy saves the types of `ml_dtypes` as untyped bytes. Those are read as `expected`, if that is such a type.
Tensor read_npy(const std::filesystem::path& path, DType expected);
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace ferrule::cli
