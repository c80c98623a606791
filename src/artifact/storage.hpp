// Writes plans as an artifact with its constants file, and reads them back.
#pragma once

#include <filesystem>

#include "ferrule/model.hpp"
#include "runtime/format/files.hpp"
#include "runtime/format/package.hpp"

namespace ferrule::artifact {

using runtime::File, runtime::FileSystem, runtime::Package;

/// Whether the file starts as an artifact of either format does.
bool looks_like_artifact(std::string_view file);

/// `encoding` is the manifest's. `constants_file` is empty for a model that has not been saved.
std::string metadata_of(std::span<const runtime::Plan> plans, const std::string& encoding,
                        const CompileOptions& options, std::string_view format = "",
                        const std::string& constants_file = "");

/// The plans' constants must be on the host. At every instant, either the earlier artifact or this one loads.
void save(std::vector<runtime::Plan> plans, const std::string& encoding, const std::filesystem::path& path,
          const FileSystem& constants, const CompileOptions& options);

/// Only the package, which loads no code and needs no constants.
Package read_package(const std::filesystem::path& path);

/// What a plan was loaded from.
struct Origin {
  std::string metadata;
  std::string artifact_name;
  std::string artifact;
  std::string constants_name;
  std::optional<File> constants;  ///< If it is in a folder.

  Files files() const;
  std::string encoding() const;
};

/// The plan that suits this machine, with its functions and constants in memory.
std::pair<runtime::Plan, Origin> load(const std::filesystem::path& path, const FileSystem& constants,
                                      const CompileOptions& options);

}  // namespace ferrule::artifact
