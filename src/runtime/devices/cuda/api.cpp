#include "runtime/devices/cuda/api.hpp"

namespace ferrule::cuda {
namespace {

constexpr int no_device = 100;

// Graphs with programmatic edges begin here.
constexpr Version oldest_driver{12, 3};
constexpr const char* driver_file = "libcuda.so.1";

void* open_driver() {
  void* library = dlopen(driver_file, RTLD_NOW);
  if (!library)
    fail<DeviceError>("device=cuda needs an NVIDIA GPU and its driver, but no CUDA driver is installed ({})",
                      dlerror());
  if (const Version version = driver_version().value(); version < oldest_driver) {
    fail<DeviceError>(
        "the NVIDIA driver is for CUDA {}.{}, and Ferrule needs {}.{} or newer. Install driver 545 or later",
        version.major, version.minor, oldest_driver.major, oldest_driver.minor);
  }
  return library;
}

}  // namespace

std::optional<Version> driver_version() {
  void* const library = dlopen(driver_file, RTLD_NOW);
  if (!library) return std::nullopt;
  int number = 0;
  Imported<int(int*)>(library, "cuDriverGetVersion")(&number);
  return Version{number / 1000, number % 1000 / 10};
}

const Api& api() {
  static const Api loaded{open_driver()};
  return loaded;
}

void check(int status, const char* function) {
  if (status == 0) return;
  if (status == no_device) fail<DeviceError>("device=cuda needs an NVIDIA GPU, but the CUDA driver finds none");
  if (status == out_of_memory) fail<DeviceError>("the GPU is out of memory (in {})", function);
  const char* text = "unknown error";
  api().error_text.unchecked(status, &text);
  fail<DeviceError>("CUDA failed in {}: {} ({})", function, text ? text : "unknown error", status);
}

}  // namespace ferrule::cuda
