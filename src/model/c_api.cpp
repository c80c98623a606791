#include "ferrule/ferrule.h"
#include "model/compiled_model.hpp"
#include "runtime/c_calls.hpp"

using ferrule::CompileOptions;
using ferrule::detail::CompiledModel;
using ferrule::runtime::guarded;
using ferrule::runtime::require_argument;

struct FerruleModel {
  const CompiledModel compiled;
  const std::string metadata = compiled.metadata();
  ferrule::detail::SessionState state;
};

namespace {

CompiledModel compiled_from(const void* input, std::size_t size, const char* options_json) {
  require_argument(input != nullptr, "the input is NULL");
  CompileOptions options = CompileOptions::from_env();
  if (options_json) options.apply_json(options_json);
  return {std::span(static_cast<const std::byte*>(input), size), options};
}

FerruleErrorCode create(FerruleModel** model, FerruleError* error, const std::function<CompiledModel()>& make) {
  return guarded(error, [&] {
    require_argument(model != nullptr, "the place for the model is NULL");
    *model = nullptr;
    *model = new FerruleModel{.compiled = make()};
  });
}

}  // namespace

FerruleErrorCode ferrule_compile_with_fs(const void* input, size_t input_size, const char* output_path,
                                         const char* options_json, FerruleError* error, const FerruleFileSystem* fs) {
  return guarded(error, [&] {
    require_argument(output_path != nullptr, "the output path is NULL");
    compiled_from(input, input_size, options_json).save(output_path, {.file_system = fs});
  });
}

FerruleErrorCode ferrule_compile(const void* input, size_t input_size, const char* options_json, FerruleModel** model,
                                 FerruleError* error) {
  return create(model, error, [&] { return compiled_from(input, input_size, options_json); });
}

FerruleErrorCode ferrule_load(const char* path, const FerruleInitOptions* given, FerruleModel** model,
                              FerruleError* error) {
  return create(model, error, [&] {
    require_argument(path != nullptr, "the path is NULL");
    const FerruleInitOptions init = ferrule::runtime::checked_options(given);
    CompileOptions options = CompileOptions::from_env();
    if (init.threads > 0) options.threads(init.threads);
    if (init.gpu > 0) options.device(ferrule::runtime::gpu_numbered(init.gpu));
    return CompiledModel(path, options, {init.constants_dir ? init.constants_dir : "", init.file_system});
  });
}

FerruleErrorCode ferrule_run(FerruleModel* model, const FerruleRun* run, FerruleError* error) {
  return guarded(error, [&] {
    require_argument(model != nullptr, "the model is NULL");
    const CompiledModel& compiled = model->compiled;
    ferrule::runtime::run_from_c(
        run, compiled.options.device().index, compiled.manifest.outputs.size(),
        [&](auto inputs, const auto& context) { return compiled.run(inputs, model->state, context); });
  });
}

void ferrule_reset(FerruleModel* model) {
  if (model) model->state.reset();
}

const char* ferrule_get_metadata_json(const FerruleModel* model) { return model ? model->metadata.c_str() : nullptr; }

void ferrule_free(FerruleModel* model) { delete model; }
