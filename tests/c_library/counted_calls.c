/* Prints how often a stream's first call, and then all its later ones, allocate or lock. */
#include "counted.h"

static leanlstm_stream* stream;

static void* call(void* count) {
  static float window[576];
  static int64_t rate = 16000;
  leanlstm_tensor inputs[3] = {{window, LEANLSTM_FLOAT32, 2, {1, 576}}, {0}, {&rate, LEANLSTM_INT64, 0, {0}}},
                  outputs[2];
  const long before = events;
  for (long at = 0; at < *(long*)count; ++at) {
    window[at] = 0.5f;
    if (leanlstm_stream_run(stream, inputs, 3, outputs, 2) || (at == 7 && leanlstm_stream_reset(stream))) return NULL;
  }
  *(long*)count = events - before;
  return count;
}

int main(int count, char** arguments) {
  leanlstm_model* model;
  if (count != 2 || leanlstm_load(arguments[1], &model) || leanlstm_stream_open(model, &stream)) return 1;
  leanlstm_model_free(model);
  long first = 1, later = 100, elsewhere = 100;
  pthread_t thread;
  void* done;
  if (!call(&first) || !call(&later) || pthread_create(&thread, NULL, call, &elsewhere)) return 1;
  if (pthread_join(thread, &done) || !done) return 1;
  printf("%ld %ld %ld\n", first, later, elsewhere);
  return 0;
}
