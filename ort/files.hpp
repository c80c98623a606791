// Artifacts and the sources of parts are files, so those that have no folder of their own pass through a temporary one.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "ferrule/error.hpp"

namespace ferrule::ort {

struct TemporaryFolder {
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "ferrule-XXXXXX";
    if (!mkdtemp(name.data()))
      throw ArtifactError("cannot make the temporary folder " + name + ". Set TMPDIR to a folder that is writable");
    path = name;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::filesystem::path path;
};

inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush))
    throw ArtifactError("cannot write " + path.string());
}

}  // namespace ferrule::ort
