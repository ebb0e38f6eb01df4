/* Runs the stand-in voice detector in ONNX Runtime on Windows, through the operator library, and prints its chances.
 * It reads the files of write_operator.py. No package ships ONNX Runtime's header, so entries go by their positions. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

enum { VERSION = 16, ONLY_ERRORS = 3, FLOAT32 = 1, INT64_TYPE = 7, WINDOW = 576, UNITS = 12 };
enum { MESSAGE = 2, NEW_ENVIRONMENT = 3, NEW_SESSION = 7, RUN = 9, NEW_OPTIONS = 10, REGISTER_LIBRARY = 29 };
enum { NEW_TENSOR = 49, DATA = 51, NEW_CPU_MEMORY = 69 };

typedef void* (*Entry)();
static Entry* api;
static void *session, *inputs[3];

static void require(int holds, const char* problem) {
  if (!holds) exit(fprintf(stderr, "run_operator: %s\n", problem) | 1);
}

static void check(void* status) { require(!status, status ? api[MESSAGE](status) : ""); }

static void* tensor(void* data, size_t bytes, const int64_t* shape, size_t rank, int type) {
  void *memory, *value;
  check(api[NEW_CPU_MEMORY](0, 0, &memory));
  check(api[NEW_TENSOR](memory, data, bytes, shape, rank, type, &value));
  return value;
}

static DWORD WINAPI run_frame(void* unused) {
  static const char *takes[] = {"input", "state", "sr"}, *gives[] = {"output", "stateN"};
  void* outputs[2] = {0};
  float* chance;
  check(api[RUN](session, unused, takes, inputs, (size_t)3, gives, (size_t)2, outputs));
  check(api[DATA](outputs[0], &chance));
  inputs[1] = outputs[1];
  return printf("%.9g\n", *chance) < 0;
}

int main(void) {
  const HMODULE runtime = LoadLibraryA("onnxruntime.dll");
  require(runtime != NULL, "cannot load onnxruntime.dll");
  const Entry* base = ((Entry)(void*)GetProcAddress(runtime, "OrtGetApiBase"))();
  api = base[0](VERSION);

  void *environment, *options, *library;
  check(api[NEW_ENVIRONMENT](ONLY_ERRORS, "run_operator", &environment));
  check(api[NEW_OPTIONS](&options));
  check(api[REGISTER_LIBRARY](options, "leanlstm_onnxruntime.dll", &library));
  check(api[NEW_SESSION](environment, L"detector.onnx", options, &session));
  FreeLibrary(library); /* which must leave it loaded */

  static float window[WINDOW], state[2 * UNITS];
  static int64_t rate = 16000;
  inputs[0] = tensor(window, sizeof window, (int64_t[]){1, WINDOW}, 2, FLOAT32);
  inputs[1] = tensor(state, sizeof state, (int64_t[]){2, 1, UNITS}, 3, FLOAT32);
  inputs[2] = tensor(&rate, sizeof rate, NULL, 0, INT64_TYPE);
  FILE* file = fopen("frames.bin", "rb");
  require(file != NULL, "cannot open frames.bin");
  /* A thread for each frame, so that the library also frees what it keeps for one. */
  while (fread(window, sizeof window, 1, file)) {
    WaitForSingleObject(CreateThread(NULL, 0, run_frame, NULL, 0, NULL), INFINITE);
  }
  return 0;
}
