// The runtime inside a NATIVE artifact: the library's own, compiled once more as one small object.
// NOLINTBEGIN(bugprone-suspicious-include)
#include <dlfcn.h>

#include "artifact/c_calls.cpp"
#include "artifact/constants.cpp"
#include "artifact/files.cpp"
#include "artifact/instance.cpp"
#include "artifact/package.cpp"
#include "artifact/params.cpp"
#include "base/check.cpp"
#include "base/interrupt.cpp"
#include "base/memory.cpp"
#include "base/number.cpp"
#include "base/spelling.cpp"
#include "base/tensor.cpp"
#include "codegen/cpu/executable.cpp"
#include "codegen/cuda/choices.cpp"
#include "codegen/cuda/executable.cpp"
#include "codegen/cuda/gpu.cpp"
#include "codegen/cuda/regions.cpp"
#include "graph/graph.cpp"
#include "graph/sizes.cpp"
#include "kernel/arena.cpp"
#include "kernel/kernel.cpp"
#include "kernel/region.cpp"
#include "runtime/backend.cpp"
#include "runtime/cores.cpp"
#include "runtime/fourier.cpp"
#include "runtime/guard_pages.cpp"
#include "runtime/host_functions.cpp"
#include "runtime/ort_random.cpp"
#include "runtime/preparation.cpp"
#include "runtime/processor.cpp"
#include "runtime/stages.cpp"
#include "runtime/thread_pool.cpp"
#include "sym/bounds.cpp"
#include "sym/evaluate.cpp"
#include "sym/expr.cpp"
#include "sym/intern.cpp"
#include "sym/print.cpp"
#include "sym/simplify.cpp"
// NOLINTEND(bugprone-suspicious-include)

// `cpu/llvm/linker.cpp` defines these for each model.
extern "C" const char ferrule_package[];
extern "C" const std::size_t ferrule_package_size;
extern "C" const char ferrule_metadata[];
extern "C" const ferrule::runtime::KernelFunction ferrule_kernels[];

struct FerruleInference {
  ferrule::runtime::Plan plan;
  std::optional<ferrule::artifact::Instance> instance;
  ferrule::artifact::SessionState state;
};

namespace {

// Found when the library is loaded, since its path may be relative and the program may change its directory.
const std::string own_folder = [] {
  Dl_info library{};
  dladdr(ferrule_package, &library);
  const std::string path = library.dli_fname;
  std::array<char, PATH_MAX> directory{};
  const bool is_relative = !path.starts_with('/') && getcwd(directory.data(), directory.size());
  return (is_relative ? directory.data() + std::string("/") : "") + path.substr(0, path.rfind('/') + 1);
}();

}  // namespace

FerruleErrorCode inference_init(const FerruleInitOptions* given, FerruleInference** inference, FerruleError* error) {
  using namespace ferrule::artifact;
  return guarded(error, [&] {
    require_argument(inference != nullptr, "the place for the model is NULL");
    *inference = nullptr;
    const FerruleInitOptions options = checked_options(given);
    Package package = decode({ferrule_package, ferrule_package_size});
    auto loaded = std::make_unique<FerruleInference>();
    loaded->plan = std::move(package.plans[choose_plan(package.plans, options.gpu)]);
    attach_constants(loaded->plan, package.constants,
                     options.file_system
                         ? FileSystem::of(*options.file_system)
                         : FileSystem::folder(options.constants_dir ? options.constants_dir : own_folder));
    for_each_stretch(loaded->plan, [](ferrule::runtime::Stretch& stretch) {
      for (auto& kernel : stretch.on_cpu) kernel.function = ferrule_kernels[kernel.number];
    });
    loaded->instance.emplace(loaded->plan, LoadSettings{options.threads, options.gpu});
    *inference = loaded.release();
  });
}

FerruleErrorCode inference_compute(FerruleInference* inference, const FerruleRun* run, FerruleError* error) {
  using namespace ferrule::artifact;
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
