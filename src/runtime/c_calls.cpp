#include "runtime/c_calls.hpp"

#include <cstdio>

#include "base/check.hpp"
#include "runtime/thread_pool.hpp"

namespace ferrule::runtime {
namespace {

static_assert(FERRULE_F32 == static_cast<int>(DType::f32) && FERRULE_U2 == static_cast<int>(DType::u2));

struct ArgumentError : Error {
  using Error::Error;
};

FerruleErrorCode code_of(const std::exception& error) {
  if (dynamic_cast<const ArgumentError*>(&error)) return FERRULE_ERROR_ARGUMENT;
  if (dynamic_cast<const ModelError*>(&error)) return FERRULE_ERROR_MODEL;
  if (dynamic_cast<const OptionError*>(&error)) return FERRULE_ERROR_OPTION;
  if (dynamic_cast<const InputError*>(&error)) return FERRULE_ERROR_INPUT;
  if (dynamic_cast<const DeviceError*>(&error) || dynamic_cast<const std::bad_alloc*>(&error))
    return FERRULE_ERROR_DEVICE;
  return dynamic_cast<const ArtifactError*>(&error) ? FERRULE_ERROR_ARTIFACT : FERRULE_ERROR_INTERNAL;
}

Tensor from_c(const FerruleTensor& given, int gpu) {
  require_argument(static_cast<unsigned>(given.dtype) <= FERRULE_U2, "an input's dtype is no FerruleDType");
  require_argument(given.rank == 0 || given.shape, "an input's shape is NULL");
  Tensor tensor(static_cast<DType>(given.dtype), {given.shape, given.shape + given.rank}, given.data, nullptr,
                given.on_gpu != 0 ? gpu_numbered(gpu) : Device());
  require_argument(given.data || tensor.bytes() == 0, "an input's data is NULL");
  return tensor;
}

}  // namespace

void require_argument(bool holds, const char* complaint) {
  if (!holds) throw ArgumentError(complaint);
}

FerruleErrorCode guarded(FerruleError* error, const std::function<void()>& action) noexcept {
  const auto report = [&](FerruleErrorCode code, const char* message) {
    if (!error) return code;
    std::snprintf(error->message, sizeof error->message, "%s", message);
    return error->code = code;
  };
  try {
    action();
    return report(FERRULE_OK, "");
  } catch (const std::exception& failure) {
    return report(code_of(failure), failure.what());
  }
}

FerruleInitOptions checked_options(const FerruleInitOptions* options) {
  if (!options) return {};
  require_argument(options->struct_size >= sizeof *options, "the options' struct_size is not set");
  require_argument(options->threads >= 0 && options->threads <= max_threads && options->gpu >= 0,
                   "the options' threads or gpu is out of range");
  return *options;
}

void run_from_c(const FerruleRun* call, int gpu, std::size_t outputs, const RunFunction& run) {
  require_argument(call && call->struct_size >= sizeof *call, "the run is NULL, or its struct_size is not set");
  require_argument(call->allocate && (call->inputs || call->input_count == 0),
                   "the run's allocator or inputs are NULL");
  std::vector<Tensor> inputs;
  for (const FerruleTensor& input : std::span(call->inputs, call->input_count)) inputs.push_back(from_c(input, gpu));

  std::vector<std::optional<Tensor>> places(outputs);
  const Allocator place = [&](std::size_t position, DType dtype, const Ints& shape,
                              Device device) -> std::optional<Tensor> {
    if (position >= outputs) return std::nullopt;
    if (places[position]) return places[position];
    const FerruleTensor type{static_cast<FerruleDType>(dtype), device == Device() ? 0 : 1, shape.size(), shape.data(),
                             nullptr};
    const std::size_t bytes = Tensor(dtype, shape, nullptr).bytes();
    void* data = call->allocate(call->user_data, position, &type, bytes);
    if (!data && bytes > 0)
      fail<DeviceError>("the allocator gave no memory for output {}, of {} bytes", position, bytes);
    return places[position].emplace(dtype, shape, data, nullptr, device);
  };
  const std::vector<Tensor> results = run(inputs, {.stream = call->stream, .allocate = &place});
  for (std::size_t i = 0; i < outputs; ++i)
    deliver(results[i], *place(i, results[i].dtype(), results[i].shape(), results[i].device()), call->stream);
}

}  // namespace ferrule::runtime
