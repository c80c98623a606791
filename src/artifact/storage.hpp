// Writes plans as an artifact with its constants file, and reads them back.
#pragma once

#include <filesystem>

#include "artifact/files.hpp"
#include "artifact/package.hpp"
#include "ferrule/options.hpp"

namespace ferrule::artifact {

/// Whether the file starts as an artifact of either format does.
bool looks_like_artifact(std::string_view file);

/// `constants_file` is empty for a model that has not been saved.
std::string metadata_of(std::span<const runtime::Plan> plans, const CompileOptions& options,
                        std::string_view format = "", const std::string& constants_file = "");

/// The plans' constants must be on the host. A failure leaves every earlier file as it was.
void save(std::vector<runtime::Plan> plans, const std::filesystem::path& path, const FileSystem& constants,
          const CompileOptions& options);

/// Only the package, which loads no code and needs no constants.
Package read_package(const std::filesystem::path& path);

/// The package with just the plan that suits this machine, whose functions and constants are in memory.
Package load(const std::filesystem::path& path, const FileSystem& constants, const CompileOptions& options);

}  // namespace ferrule::artifact
