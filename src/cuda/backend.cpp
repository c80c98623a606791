#include "cuda/backend.hpp"
namespace ferrule::cuda {
std::unique_ptr<runtime::Backend> make_backend(const CompileOptions&) { fail<DeviceError>("no CUDA GPU"); }
}  // namespace ferrule::cuda
