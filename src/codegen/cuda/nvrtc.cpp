#include "codegen/cuda/nvrtc.hpp"

#include <array>

#include "codegen/kernel_cache.hpp"
#include "runtime/devices/cuda/api.hpp"

namespace ferrule::cuda {
namespace {

struct Skeleton {
  const char* name;
  const char* text;
};
constexpr Skeleton skeletons[] = {
#include "skeletons.inc"
};

const char* package_for(const std::optional<Version>& driver) {
  return driver && driver->major == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc";
}

/// A driver loads the code of its own major release and of earlier ones. A later NVRTC can still make artifacts.
void* open_nvrtc() {
  const std::optional<Version> driver = driver_version();
  std::array names{"libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"};
  if (driver && driver->major == 12) std::swap(names[0], names[1]);
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW)) return library;
  }
  fail<DeviceError>(
      "cannot find NVRTC (libnvrtc.so.13 or .12), which compiles CUDA kernels. Install the CUDA toolkit, or `pip "
      "install {}`",
      package_for(driver));
}

struct Nvrtc {
  void* library = open_nvrtc();
  Imported<int(int*, int*)> version{library, "nvrtcVersion"};
  Imported<int(void**, const char*, const char*, int, const char* const*, const char* const*)> create{
      library, "nvrtcCreateProgram"};
  Imported<int(void**)> destroy{library, "nvrtcDestroyProgram"};
  Imported<int(void*, int, const char* const*)> compile{library, "nvrtcCompileProgram"};
  Imported<int(void*, std::size_t*)> log_size{library, "nvrtcGetProgramLogSize"};
  Imported<int(void*, char*)> log{library, "nvrtcGetProgramLog"};
  Imported<int(void*, std::size_t*)> cubin_size{library, "nvrtcGetCUBINSize"};
  Imported<int(void*, char*)> cubin{library, "nvrtcGetCUBIN"};
  Imported<int(void*, std::size_t*)> ptx_size{library, "nvrtcGetPTXSize"};
  Imported<int(void*, char*)> ptx{library, "nvrtcGetPTX"};
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

Version nvrtc_version() {
  Version version{};
  nvrtc().version(&version.major, &version.minor);
  return version;
}

// Contraction stays off: a value that is computed twice must come out the same, or x - max(x) need not be 0.
std::vector<std::string> options_for(const Recipe& recipe) {
  const auto [capability, approximates, is_portable] = recipe;
  const char* with_warpgroups = capability == 90 && !is_portable ? "a" : "";
  return {fmt::format("--gpu-architecture={}_{}{}", is_portable ? "compute" : "sm", capability, with_warpgroups),
          "--std=c++17",
          "--device-as-default-execution-space",
          "--fmad=false",
          "--disable-warnings",
          fmt::format("--define-macro=APPROXIMATES={}", int{approximates}),
          fmt::format("--prec-div={}", !approximates),
          fmt::format("--prec-sqrt={}", !approximates)};
}

}  // namespace

void check_driver_suits_nvrtc() {
  const Version driver = driver_version().value();
  if (nvrtc_version().major <= driver.major) return;
  fail<DeviceError>(
      "the NVIDIA driver is for CUDA {}.{}, and cannot load what NVRTC {} compiles. Run `pip install {}`, or install a "
      "driver for CUDA {}",
      driver.major, driver.minor, nvrtc_version().major, package_for(driver), nvrtc_version().major);
}

std::vector<std::string> compile_all(const std::vector<std::string>& sources, const Recipe& recipe,
                                     const codegen::KernelCache& cache) {
  const auto [major, minor] = nvrtc_version();
  std::string all;
  for (const Skeleton& skeleton : skeletons) all += skeleton.text;
  const std::string key =
      fmt::format("NVRTC {}.{} {} {}", major, minor, options_for(recipe), codegen::content_hash(all));
  return cache.compile_all(sources, key, [&](const std::string& source) { return compile(source, recipe); });
}

std::string compile(const std::string& source, const Recipe& recipe) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : skeletons) {
    names.push_back(name);
    texts.push_back(text);
  }
  const std::vector<std::string> options = options_for(recipe);
  std::vector<const char*> flags;
  for (const std::string& option : options) flags.push_back(option.c_str());

  void* program = nullptr;
  ensure(nvrtc().create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                        names.data()) == 0,
         "NVRTC refused a program");
  const int status = nvrtc().compile(program, static_cast<int>(flags.size()), flags.data());
  std::size_t size = 0;
  (status != 0 ? nvrtc().log_size : recipe.is_portable ? nvrtc().ptx_size : nvrtc().cubin_size)(program, &size);
  std::string output(size, '\0');
  (status != 0 ? nvrtc().log : recipe.is_portable ? nvrtc().ptx : nvrtc().cubin)(program, output.data());
  nvrtc().destroy(&program);
  constexpr int invalid_option = 5;
  if (status == invalid_option)
    fail<DeviceError>("this NVRTC cannot compile for sm_{}: {}", recipe.capability, output.c_str());
  if (status != 0) internal_error(fmt::format("NVRTC failed:\n{}\n{}", output.c_str(), source));
  return output;
}

}  // namespace ferrule::cuda
