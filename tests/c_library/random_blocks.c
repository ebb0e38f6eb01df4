/* Prints how often 10,000 calls of an amplifier allocate or lock, at random lengths up to a stated block. */
#include "counted.h"

int main(int count, char** arguments) {
  static float block[512];
  leanlstm_model* model;
  leanlstm_stream* stream;
  leanlstm_tensor inputs[3] = {{block, LEANLSTM_FLOAT32, 1, {512}}, {0}, {0}}, outputs[3];
  if (count != 2 || leanlstm_load(arguments[1], &model) || leanlstm_stream_open(model, &stream)) return 1;
  if (leanlstm_stream_reserve(stream, inputs, 3)) return 1;
  const long before = events;
  for (uint32_t call = 0, random = 1; call < 10000; ++call) {
    random = random * 1664525u + 1013904223u;
    inputs[0].shape[0] = (random >> 16) % 513;
    if (leanlstm_stream_run(stream, inputs, 3, outputs, 3) || outputs[0].shape[0] != inputs[0].shape[0]) return 1;
  }
  const long later = events - before;
  printf("%ld %ld\n", before, later);
  return 0;
}
