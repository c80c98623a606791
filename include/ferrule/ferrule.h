/* Ferrule's C interface. No exception crosses it. Options are NULL or a JSON object, which overrides the defaults and
   the FERRULE_ variables of the environment. */
#ifndef FERRULE_H
#define FERRULE_H

#include "ferrule/artifact.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A model with its own state, which starts as zeros. Several threads may run one at once. */
typedef struct FerruleModel FerruleModel;

/* Compiles the bytes of a model to an artifact on disk. Its constants go to `fs`, or beside it where that is NULL. */
FERRULE_C_API FerruleErrorCode ferrule_compile_with_fs(const void* input, size_t input_size, const char* output_path,
                                                       const char* options_json, FerruleError* error,
                                                       const FerruleFileSystem* fs);
/* Compiles them for this process alone. */
FERRULE_C_API FerruleErrorCode ferrule_compile(const void* input, size_t input_size, const char* options_json,
                                               FerruleModel** model, FerruleError* error);
/* Loads an artifact of either format. `options` may be NULL. */
FERRULE_C_API FerruleErrorCode ferrule_load(const char* path, const FerruleInitOptions* options, FerruleModel** model,
                                            FerruleError* error);
FERRULE_C_API FerruleErrorCode ferrule_run(FerruleModel* model, const FerruleRun* run, FerruleError* error);
/* Zeroes the state. */
FERRULE_C_API void ferrule_reset(FerruleModel* model);
/* As `inference_get_metadata_json`. The text lasts as long as the model. */
FERRULE_C_API const char* ferrule_get_metadata_json(const FerruleModel* model);
FERRULE_C_API void ferrule_free(FerruleModel* model);

#ifdef __cplusplus
}
#endif
#endif
