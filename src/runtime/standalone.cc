// The entry points of a NATIVE artifact, which is the runtime linked with one model's kernels and package.
#include <dlfcn.h>
#include <unistd.h>

#include <climits>

#include "runtime/c_calls.hpp"
#include "runtime/cores.hpp"
#include "runtime/devices/cpu/driver.hpp"
#include "runtime/format/constants.hpp"
#include "runtime/format/library.hpp"
#include "runtime/instance.hpp"

// `codegen/cpu/llvm/linker.cpp` defines these for each model.
extern "C" const char ferrule_package[];
extern "C" const std::size_t ferrule_package_size;
extern "C" const char ferrule_metadata[];
extern "C" const ferrule::runtime::KernelFunction ferrule_kernels[];

struct FerruleInference {
  ferrule::runtime::Plan plan;
  std::optional<ferrule::runtime::Instance> instance;
  ferrule::runtime::SessionState state;
};

namespace {

// Found when the library is loaded, since its path may be relative and the program may change its directory.
const std::string own_path = [] {
  Dl_info library{};
  dladdr(ferrule_package, &library);
  const std::string path = library.dli_fname;
  std::array<char, PATH_MAX> directory{};
  const bool is_relative = !path.starts_with('/') && getcwd(directory.data(), directory.size());
  return is_relative ? fmt::format("{}/{}", directory.data(), path) : path;
}();

/// Checks the file and not the memory, in which a debugger sets breakpoints. A file that has been removed or replaced
/// since it was loaded says nothing about this code.
ferrule::runtime::Package own_package() {
  using namespace ferrule::runtime;
  const std::string_view package(ferrule_package, ferrule_package_size);
  const std::optional<File> file = File::open(FileSystem::folder(""), own_path);
  try {
    const std::string_view bytes = file ? std::string_view(static_cast<const char*>(file->map()), file->size()) : "";
    if (package_in_library(bytes) == package) check_library(bytes);
    return decode(open_envelope(package).content);
  } catch (const ferrule::ArtifactError& error) {
    ferrule::fail<ferrule::ArtifactError>("{}: {}", own_path, error.what());
  }
}

}  // namespace

FerruleErrorCode inference_init(const FerruleInitOptions* given, FerruleInference** inference, FerruleError* error) {
  using namespace ferrule::runtime;
  return guarded(error, [&] {
    require_argument(inference != nullptr, "the place for the model is NULL");
    *inference = nullptr;
    const FerruleInitOptions options = checked_options(given);
    const int threads = options.threads > 0 ? options.threads : allowed_threads();
    const std::string folder =
        options.constants_dir ? options.constants_dir : own_path.substr(0, own_path.rfind('/') + 1);
    Package package = own_package();
    auto loaded = std::make_unique<FerruleInference>();
    loaded->plan = std::move(package.plans[choose_plan(package.plans, options.gpu)]);
    attach_constants(loaded->plan, package.constants,
                     options.file_system ? FileSystem::of(*options.file_system) : FileSystem::folder(folder), threads);
    ferrule::cpu::for_each_function(
        loaded->plan, [](ferrule::cpu::KernelCode& code) { code.function = ferrule_kernels[code.number]; });
    loaded->instance.emplace(loaded->plan, LoadSettings{options.gpu, {threads}});
    *inference = loaded.release();
  });
}

FerruleErrorCode inference_compute(FerruleInference* inference, const FerruleRun* run, FerruleError* error) {
  using namespace ferrule::runtime;
  return guarded(error, [&] {
    require_argument(inference != nullptr, "the model is NULL");
    const Instance& instance = *inference->instance;
    run_from_c(run, instance.device.index, instance.plan.outputs.size(),
               [&](std::span<const ferrule::Tensor> inputs, const ferrule::runtime::RunContext& context) {
                 return instance.run(inputs, inference->state, context);
               });
  });
}

void inference_cleanup(FerruleInference* inference) { delete inference; }

const char* inference_get_metadata_json() { return ferrule_metadata; }
