/* silero_onnxruntime MODEL CALLS */
#include <onnxruntime_c_api.h>

#include "silero.h"

static const OrtApi* api;
static OrtSession* session;
static OrtValue* inputs[3];

static void check(OrtStatus* status) {
  if (status) exit(fputs(api->GetErrorMessage(status), stderr) | 1);
}

static OrtValue* tensor(void* data, size_t bytes, const int64_t* shape, size_t rank, ONNXTensorElementDataType type) {
  OrtMemoryInfo* memory;
  OrtValue* value;
  check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  check(api->CreateTensorWithDataAsOrtValue(memory, data, bytes, shape, rank, type, &value));
  api->ReleaseMemoryInfo(memory);
  return value;
}

static float call(void) {
  static const char *takes[] = {"input", "state", "sr"}, *gives[] = {"output", "stateN"};
  OrtValue* outputs[2] = {0};
  float* data;
  check(api->Run(session, NULL, takes, (const OrtValue* const*)inputs, 3, gives, 2, outputs));
  check(api->GetTensorMutableData(outputs[0], (void**)&data));
  const float chance = *data;
  api->ReleaseValue(outputs[0]);
  api->ReleaseValue(inputs[1]);
  inputs[1] = outputs[1];
  return chance;
}

int main(int count, char** arguments) {
  static float window[WINDOW], state[STATE];
  static int64_t rate = RATE;
  OrtEnv* environment;
  OrtSessionOptions* options;
  if (count != 3) return 2;
  api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  check(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "silero", &environment));
  check(api->CreateSessionOptions(&options));
  check(api->SetIntraOpNumThreads(options, 1));
  check(api->CreateSession(environment, arguments[1], options, &session));
  inputs[0] = tensor(window, sizeof window, (int64_t[]){1, WINDOW}, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  inputs[1] = tensor(state, sizeof state, (int64_t[]){2, 1, STATE / 2}, 3, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  inputs[2] = tensor(&rate, sizeof rate, NULL, 0, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
  report(call, atoi(arguments[2]));
}
