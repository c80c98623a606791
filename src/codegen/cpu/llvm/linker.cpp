#include "codegen/cpu/llvm/linker.hpp"

#include <lld/Common/Driver.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Signals.h>

#include <cstring>
#include <fstream>
#include <mutex>

#include "base/check.hpp"
#include "base/memory.hpp"
#include "codegen/cpu/llvm/runtime_parts.hpp"
#include "codegen/cpu/llvm/toolchain.hpp"
#include "runtime/format/library.hpp"

LLD_HAS_DRIVER(elf)

namespace ferrule::cpu {
namespace {

std::string tables(std::size_t functions, std::string_view package, std::string_view metadata) {
  std::string text =
      global_bytes("ferrule_package", package, fmt::format(", section \"{}\"", runtime::package_section)) +
      global_bytes("ferrule_checksum", std::string(8, '\0'),
                   fmt::format(", section \"{}\"", runtime::checksum_section)) +
      global_bytes("ferrule_metadata", std::string(metadata) + '\0') +
      fmt::format("@ferrule_package_size = constant i64 {}\n", package.size());
  std::vector<std::string> pointers;
  for (std::size_t i = 0; i < functions; ++i) {
    text += fmt::format("declare void @{}()\n", function_name(i));
    pointers.push_back("ptr @" + function_name(i));
  }
  return text + fmt::format("@ferrule_kernels = constant [{} x ptr] [{}]\n", functions, fmt::join(pointers, ", "));
}

void run_linker(const std::vector<std::string>& arguments) {
  std::vector<const char*> pointers;
  for (const std::string& argument : arguments) pointers.push_back(argument.c_str());
  std::string complaints;
  llvm::raw_string_ostream stream(complaints);
  // LLD keeps its state in globals.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const lld::Result result = lld::lldMain(pointers, stream, stream, {{lld::Gnu, &lld::elf::link}});
  // It hooks signals to remove its output, which would take Ctrl-C from the program around us.
  llvm::sys::unregisterHandlers();
  if (result.retCode != 0) fail<ArtifactError>("linking failed: {}", complaints);
}

}  // namespace

std::string function_name(std::size_t number) { return fmt::format("ferrule_kernel_{}", number); }

std::string global_bytes(std::string_view name, std::string_view bytes, std::string_view attributes) {
  std::string escaped;
  llvm::raw_string_ostream stream(escaped);
  llvm::printEscapedString(bytes, stream);
  return fmt::format("@{} = constant [{} x i8] c\"{}\"{}\n", name, bytes.size(), escaped, attributes);
}

std::string link_artifact(const std::string& architecture, const std::vector<std::string>& objects,
                          std::string_view package, std::string_view metadata) {
  if (std::ranges::count(runtime_parts, architecture, &Part::architecture) == 0) {
    fail<OptionError>(
        "this build of Ferrule has no runtime for {}. Install Debian's libstdc++ for cross-compiling to it, and build "
        "again",
        architecture);
  }
  llvm::SmallString<128> folder;
  if (const auto error = llvm::sys::fs::createUniqueDirectory("ferrule", folder)) {
    fail<ArtifactError>("cannot make a temporary folder: {}", error.message());
  }
  const auto clean_up = llvm::make_scope_exit([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  const auto saved = [&](std::string_view name, std::string_view bytes) {
    std::string path = fmt::format("{}/{}", folder.c_str(), name);
    if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush))
      fail<ArtifactError>("cannot write {}: {}", path, std::strerror(errno));
    return path;
  };

  // The pool's threads outlive every model, so the library must stay loaded.
  const std::string output = saved("artifact.so", "");
  std::vector<std::string> arguments{"ld.lld", "-shared", "-o", output, "-z", "nodelete", "-z", "noexecstack",
                                     "--gc-sections", "--undefined=ferrule_checksum",
                                     // LLD keeps a pointer to this symbol from one link to the next. A link that does
                                     // not name it, as on AArch64, would write through that, into freed memory.
                                     "--undefined=_GLOBAL_OFFSET_TABLE_", "--strip-all", "--eh-frame-hdr",
                                     "--threads=1", "--no-mmap-output-file", "--version-script",
                                     saved("exports", "{ global: inference_*; local: *; };")};
  for (const Part& part : runtime_parts) {
    if (part.architecture == architecture) arguments.push_back(saved(part.name, {part.begin, part.end}));
  }
  for (std::size_t i = 0; i < objects.size(); ++i) arguments.push_back(saved(function_name(i) + ".o", objects[i]));
  const Target plain{.processor = {architecture, "generic"}};
  arguments.push_back(saved("tables.o", compile_to_object(tables(objects.size(), package, metadata), plain, 0)));
  run_linker(arguments);
  std::string library(map_file(output).text());
  runtime::seal_library(library);
  return library;
}

}  // namespace ferrule::cpu
