// NumPy's .npy and .npz formats.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "ferrule/tensor.hpp"

namespace ferrule::cli {

/// NumPy saves the types of `ml_dtypes` as untyped bytes. Those are read as `expected`, if that is such a type.
Tensor read_npy(const std::filesystem::path& path, DType expected);
/// Gets an array's name, and whether it is the file's only one. Gives the type to expect, or nothing to pass it over.
using WantedArrays = std::function<std::optional<DType>(const std::string& name, bool is_alone)>;
std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, const WantedArrays& expected);
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace ferrule::cli
