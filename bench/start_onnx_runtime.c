/* Runs a BERT-like model once in ONNX Runtime, on inputs that are all ones, and prints the first element of its output.
   The arguments are the model's file and the number of tokens. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* api;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "error: %s\n", api->GetErrorMessage(status));
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtMemoryInfo* memory;
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "start", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->CreateSession(environment, argv[1], options, &session));
  check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));

  const int64_t shape[] = {1, atol(argv[2])};
  int64_t* ones = malloc(shape[1] * sizeof *ones);
  for (int64_t i = 0; i < shape[1]; ++i) ones[i] = 1;
  OrtValue *input, *output = NULL;
  check(api->CreateTensorWithDataAsOrtValue(memory, ones, shape[1] * sizeof *ones, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &input));
  const char* names[] = {"input_ids", "attention_mask", "token_type_ids", "last_hidden_state"};
  const OrtValue* inputs[] = {input, input, input};
  check(api->Run(session, NULL, names, inputs, 3, names + 3, 1, &output));
  float* values;
  check(api->GetTensorMutableData(output, (void**)&values));
  printf("%.7g\n", values[0]);
  return fflush(stdout);
}
