// Reads GGUF files. Tensors stay in the mapped file.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/block_format.hpp"

namespace ferrule::gguf {

struct Entry {
  Ints shape;  ///< The outermost axis first, which is the reverse of the file's order.
  std::optional<BlockFormat> format;
  Tensor data;  ///< Floats in that shape, or else the bytes of the blocks.
};

struct File {
  nlohmann::json metadata = nlohmann::json::object();
  std::map<std::string, Entry> tensors;
};

/// Any part of a split model gives the whole. Throws `ModelError`.
File read(const std::filesystem::path& path);

}  // namespace ferrule::gguf
