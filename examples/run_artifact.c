/* Runs a NATIVE artifact from plain C, on inputs that are all ones:
 *
 *   ferrule compile model.onnx -o model.so
 *   cc run_artifact.c -I path/to/include ./model.so -o run
 *   ./run i64:1x128 i64:1x128 i64:1x128
 *
 * Each argument is the type, i64 or f32, and the shape of one input. The first output must be f32. */
#include <ferrule/artifact.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_TENSORS = 16, MOST_AXES = 8, RUNS = 20 };

struct Output {
  void* data;
  size_t bytes;
};

/* Sizes may be known only during the run, so the model asks for the memory of each output. */
static void* allocate(void* outputs, size_t position, const FerruleTensor* type, size_t bytes) {
  (void)type;
  if (position >= MOST_TENSORS) return NULL;
  struct Output* output = (struct Output*)outputs + position;
  output->bytes = bytes;
  return output->data = realloc(output->data, bytes + 1);
}

static FerruleTensor ones(char* text, int64_t* shape) {
  FerruleTensor tensor = {.dtype = strncmp(text, "i64", 3) == 0 ? FERRULE_I64 : FERRULE_F32, .shape = shape};
  int64_t count = 1;
  for (char* next = strchr(text, ':'); next && next[0] && next[1] && tensor.rank < MOST_AXES;) {
    count *= shape[tensor.rank++] = strtol(next + 1, &next, 10);
  }
  tensor.data = malloc(count * sizeof(int64_t) + 1);
  for (int64_t i = 0; i < count; ++i) {
    if (tensor.dtype == FERRULE_I64) ((int64_t*)tensor.data)[i] = 1;
    if (tensor.dtype == FERRULE_F32) ((float*)tensor.data)[i] = 1;
  }
  return tensor;
}

static double milliseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

int main(int argc, char** argv) {
  FerruleTensor inputs[MOST_TENSORS];
  int64_t shapes[MOST_TENSORS][MOST_AXES];
  struct Output outputs[MOST_TENSORS] = {0};
  FerruleRun run = {.struct_size = sizeof run, .inputs = inputs, .allocate = allocate, .user_data = outputs};
  for (size_t i = 0; i + 1 < (size_t)argc && i < MOST_TENSORS; ++i)
    inputs[run.input_count++] = ones(argv[i + 1], shapes[i]);

  FerruleInference* model = NULL;
  FerruleError error;
  if (inference_init(NULL, &model, &error) != FERRULE_OK || inference_compute(model, &run, &error) != FERRULE_OK) {
    fprintf(stderr, "error: %s\n", error.message);
    return (int)error.code;
  }
  for (size_t i = 0; i < outputs[0].bytes / sizeof(float) && i < 4; ++i) printf("%.7g ", ((float*)outputs[0].data)[i]);
  printf("\n");
  fflush(stdout);

  const double start = milliseconds();
  for (int i = 0; i < RUNS; ++i) inference_compute(model, &run, NULL);
  printf("%.3f ms a run\n", (milliseconds() - start) / RUNS);
  inference_cleanup(model);
  return 0;
}
