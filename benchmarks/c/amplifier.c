/* Nanoseconds for a sample of a saved NAM model, in calls of one sample and of 64. */
#include <leanlstm.h>
#include <stdio.h>
#include <time.h>

enum { SAMPLES = 64 * 300, ROUNDS = 100 };

static double nanoseconds(leanlstm_stream* stream, int block) {
  static float audio[64] = {0.3f, -0.2f, 0.1f};
  leanlstm_tensor inputs[3] = {{audio, LEANLSTM_FLOAT32, 1, {block}}}, outputs[3];
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int done = 0; done < SAMPLES; done += block) {
    if (leanlstm_stream_run(stream, inputs, 3, outputs, 3)) return puts(leanlstm_error_message()), 0;
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  return ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / SAMPLES;
}

int main(int count, char** arguments) {
  leanlstm_model* model;
  leanlstm_stream* stream;
  if (count != 2 || leanlstm_load(arguments[1], &model) || leanlstm_stream_open(model, &stream)) return 1;
  double least[2] = {1e9, 1e9};
  for (int round = 0; round < 2 * ROUNDS; ++round) {
    const double took = nanoseconds(stream, round % 2 ? 64 : 1);
    if (took < least[round % 2]) least[round % 2] = took;
  }
  printf("%.0f ns alone, %.0f ns in a block of 64: %.2f times\n", least[0], least[1], least[0] / least[1]);
  return 0;
}
