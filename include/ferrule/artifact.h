/* The C interface of a NATIVE artifact. A program that includes this and links the artifact needs nothing else. */
#ifndef FERRULE_ARTIFACT_H
#define FERRULE_ARTIFACT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_C_API __attribute__((visibility("default")))

typedef enum FerruleErrorCode {
  FERRULE_OK = 0,
  FERRULE_ERROR_ARGUMENT = 1, /* A null pointer, or a struct whose size is not set. */
  FERRULE_ERROR_MODEL = 2,    /* The model cannot be read or compiled. */
  FERRULE_ERROR_OPTION = 3,
  FERRULE_ERROR_INPUT = 4,
  FERRULE_ERROR_DEVICE = 5,   /* The processor or the GPU is missing, lacks a feature or memory, or failed. */
  FERRULE_ERROR_ARTIFACT = 6, /* An artifact or its constants cannot be written or read. */
  FERRULE_ERROR_INTERNAL = 7
} FerruleErrorCode;

/* Every function that takes one also accepts NULL. */
typedef struct FerruleError {
  FerruleErrorCode code;
  char message[2044];
} FerruleError;

/* Types narrower than a byte take one byte each, in its low bits. */
typedef enum FerruleDType {
  FERRULE_BOOL = 0,
  FERRULE_I8,
  FERRULE_I16,
  FERRULE_I32,
  FERRULE_I64,
  FERRULE_U8,
  FERRULE_U16,
  FERRULE_U32,
  FERRULE_U64,
  FERRULE_F16,
  FERRULE_BF16,
  FERRULE_F32,
  FERRULE_F64,
  FERRULE_F8E4M3,
  FERRULE_F8E4M3FNUZ,
  FERRULE_F8E5M2,
  FERRULE_F8E5M2FNUZ,
  FERRULE_F8E8M0,
  FERRULE_F4E2M1,
  FERRULE_I4,
  FERRULE_U4,
  FERRULE_I2,
  FERRULE_U2
} FerruleDType;

/* Dense and row-major. */
typedef struct FerruleTensor {
  FerruleDType dtype;
  int32_t on_gpu; /* Whether `data` is memory of the model's GPU. */
  size_t rank;
  const int64_t* shape;
  void* data;
} FerruleTensor;

/* Gives memory for the output at `position`, or NULL to fail the run. It is called once for each output, also for an
   empty one, where NULL is fine. `type` has no data, and lasts only for the call. It is on the GPU if any input is. */
typedef void* (*FerruleAllocator)(void* user_data, size_t position, const FerruleTensor* type, size_t bytes);

typedef struct FerruleRun {
  size_t struct_size;          /* sizeof(FerruleRun) */
  const FerruleTensor* inputs; /* In the order of the metadata. */
  size_t input_count;
  FerruleAllocator allocate;
  void* user_data;
  void* stream; /* The CUstream that tensors on the GPU are ordered by. */
} FerruleRun;

/* Where the constants file lives. Each callback gives 0, or an `errno` value: ENOENT for a file that does not exist. */
typedef struct FerruleFileSystem {
  size_t struct_size; /* sizeof(FerruleFileSystem) */
  void* user_data;
  /* A file that is opened for writing starts empty, and must not replace an older one before `commit`. */
  int (*open)(void* user_data, const char* name, int for_writing, void** file);
  int (*size)(void* user_data, void* file, uint64_t* bytes);
  int (*read)(void* user_data, void* file, uint64_t offset, void* to, size_t bytes);
  /* May be NULL. Gives the whole file, which stays valid until `close`. */
  int (*map)(void* user_data, void* file, const void** data);
  /* Appends. These two may be NULL where nothing is compiled. */
  int (*write)(void* user_data, void* file, const void* from, size_t bytes);
  int (*commit)(void* user_data, void* file);
  void (*close)(void* user_data, void* file);
} FerruleFileSystem;

/* Zeros give the defaults. */
typedef struct FerruleInitOptions {
  size_t struct_size;                   /* sizeof(FerruleInitOptions) */
  const char* constants_dir;            /* By default, the folder of the artifact. */
  const FerruleFileSystem* file_system; /* Takes the place of the disk. Its callbacks must outlive the model. */
  int32_t threads;                      /* By default, every core that the process is allowed. */
  int32_t gpu;                          /* Which one, for a CUDA or a Vulkan artifact. */
} FerruleInitOptions;

/* A loaded model with its own state, which starts as zeros. Several threads may run one at once. */
typedef struct FerruleInference FerruleInference;

/* `options` may be NULL. */
FERRULE_C_API FerruleErrorCode inference_init(const FerruleInitOptions* options, FerruleInference** inference,
                                              FerruleError* error);
FERRULE_C_API FerruleErrorCode inference_compute(FerruleInference* inference, const FerruleRun* run,
                                                 FerruleError* error);
FERRULE_C_API void inference_cleanup(FerruleInference* inference);
/* The format and its version, the targets, the options, and the names, types and shapes of inputs and outputs. */
FERRULE_C_API const char* inference_get_metadata_json(void);

#ifdef __cplusplus
}
#endif
#endif
