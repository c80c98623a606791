// The safetensors format: a length, a JSON header, and the bytes of the tensors.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "ferrule/tensor.hpp"

namespace ferrule::safetensors {

struct File {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

/// Tensors stay in the mapped file. Throws `ModelError`.
File read(const std::filesystem::path& path);

/// What comes before the bytes of the tensors, which follow in the order of their names.
std::string header_of(const File& file);

}  // namespace ferrule::safetensors
