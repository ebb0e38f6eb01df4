/* silero_leanlstm MODEL CALLS */
#include <leanlstm.h>

#include "silero.h"

static leanlstm_stream* stream;

static void check(leanlstm_status status) {
  if (status) exit(fputs(leanlstm_error_message(), stderr) | 1);
}

static float call(void) {
  static const float window[WINDOW];
  static const int64_t rate = RATE;
  const leanlstm_tensor inputs[3] = {{window, LEANLSTM_FLOAT32, 2, {1, WINDOW}}, {0}, {&rate, LEANLSTM_INT64, 0, {0}}};
  leanlstm_tensor outputs[2];
  check(leanlstm_stream_run(stream, inputs, 3, outputs, 2));
  return *(const float*)outputs[0].data;
}

int main(int count, char** arguments) {
  leanlstm_model* model;
  if (count != 3) return 2;
  check(leanlstm_load(arguments[1], &model));
  check(leanlstm_stream_open(model, &stream));
  report(call, atoi(arguments[2]));
}
