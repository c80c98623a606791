// The constants file: a header, then each weight as its kernels read it.
#pragma once

#include "runtime/format/files.hpp"
#include "runtime/format/package.hpp"

namespace ferrule::runtime {

/// The contents of a file to be.
struct ConstantsLayout {
  ConstantsLink link;
  std::vector<Constant> distinct;
};

/// Gives each constant its offset. They must be on the host. The id also depends on `artifact_name`, so that no two
/// artifacts share a file that compiling either would replace.
ConstantsLayout lay_out_constants(std::span<Plan> plans, const std::string& artifact_name);
void write_constants(const ConstantsLayout& layout, const File& file);

/// The id in a file's header, or 0 if it is no constants file. Nothing if there is no such file.
std::optional<std::uint64_t> constants_id(const FileSystem& system, const std::string& name);

/// Two files cannot be replaced in one step. So new constants wait under this name until their artifact is in place.
inline std::string staged_name(const std::string& name) { return name + ".next"; }

/// Points the plan's constants into the file, or its staged successor, and gives that. Throws `ArtifactError` unless
/// it is the one linked to, whole and undamaged.
File attach_constants(Plan& plan, const ConstantsLink& link, const FileSystem& system, int threads);

}  // namespace ferrule::runtime
