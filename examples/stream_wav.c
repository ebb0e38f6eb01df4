/* Streams a WAV file through a voice detector such as Silero's, and prints the chance of speech in each frame.
 *
 *   cc stream_wav.c $(leanlstm config --cflags --libs) -o stream_wav
 *   ./stream_wav vad.safetensors speech.wav
 *
 * The file must be 16-bit mono PCM at 16 kHz. The model takes 64 samples of context and 512 new ones, and carries its
 * state; any input of whole numbers is given the rate. The samples are read as a little-endian CPU has them.
 */
#include <leanlstm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#endif

enum { RATE = 16000, OVERLAP = 64, FRAME = 512, MOST_PORTS = 16 };

static void require(int holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "stream_wav: %s\n", problem);
  exit(1);
}

static void check(leanlstm_status status) { require(status == LEANLSTM_OK, leanlstm_error_message()); }

#ifdef _WIN32 /* which gives main its arguments in a code page that lacks most letters */
static const wchar_t* wide_argument(int at) {
  int count;
  return CommandLineToArgvW(GetCommandLineW(), &count)[at];
}

static const char* utf8_argument(char** arguments, int at) {
  static char text[4096];
  return WideCharToMultiByte(CP_UTF8, 0, wide_argument(at), -1, text, sizeof text, NULL, NULL) ? text : arguments[at];
}

static FILE* open_argument(char** arguments, int at) {
  (void)arguments;
  return _wfopen(wide_argument(at), L"rb");
}
#else
static const char* utf8_argument(char** arguments, int at) { return arguments[at]; }
static FILE* open_argument(char** arguments, int at) { return fopen(arguments[at], "rb"); }
#endif

/* Leaves the file at its first sample, and returns their number. */
static size_t skip_header(FILE* file) {
  struct {
    char name[4];
    uint32_t size;
  } chunk;
  struct {
    uint16_t encoding, channels;
    uint32_t rate, bytes_per_second;
    uint16_t bytes_per_sample, bits;
  } format = {0};
  char start[12];
  require(fread(start, sizeof start, 1, file) && !memcmp(start, "RIFF", 4) && !memcmp(start + 8, "WAVE", 4),
          "that is no WAV file");
  while (fread(&chunk, sizeof chunk, 1, file)) {
    long left = (long)chunk.size + chunk.size % 2;
    if (!memcmp(chunk.name, "data", 4)) {
      require(format.channels == 1 && format.rate == RATE && format.bits == 16,
              "the audio must be 16-bit mono PCM at 16 kHz");
      return chunk.size / 2;
    }
    if (!memcmp(chunk.name, "fmt ", 4) && chunk.size >= sizeof format)
      left -= (long)fread(&format, 1, sizeof format, file);
    fseek(file, left, SEEK_CUR);
  }
  require(0, "the WAV file has no samples");
  return 0;
}

int main(int count, char** arguments) {
  require(count == 3, "usage: stream_wav MODEL WAV");
  leanlstm_model* model;
  leanlstm_stream* stream;
  check(leanlstm_load(utf8_argument(arguments, 1), &model));
  check(leanlstm_stream_open(model, &stream));
  const size_t input_count = leanlstm_input_count(model), output_count = leanlstm_output_count(model);
  require(input_count <= MOST_PORTS && output_count <= MOST_PORTS, "the model has too many inputs or outputs");

  static float window[OVERLAP + FRAME];
  static const int64_t rate = RATE;
  static leanlstm_tensor inputs[MOST_PORTS], outputs[MOST_PORTS]; /* a state stays zero, and the stream supplies it */
  for (size_t at = 0; at < input_count; ++at) {
    const leanlstm_port* port = leanlstm_input(model, at);
    const leanlstm_tensor audio = {window, LEANLSTM_FLOAT32, 2, {1, OVERLAP + FRAME}};
    const leanlstm_tensor scalar = {&rate, LEANLSTM_INT64, 0, {0}};
    if (port->state < 0) inputs[at] = port->type == LEANLSTM_FLOAT32 ? audio : scalar;
  }

  FILE* file = open_argument(arguments, 2);
  require(file != NULL, "cannot open the WAV file");
  size_t left = skip_header(file), read;
  for (long frame = 0;; ++frame, left -= read) {
    int16_t samples[FRAME] = {0}; /* the last frame is filled with silence */
    if (!(read = fread(samples, sizeof *samples, left < FRAME ? left : FRAME, file))) break;
    memcpy(window, window + FRAME, OVERLAP * sizeof *window);
    for (int at = 0; at < FRAME; ++at) window[OVERLAP + at] = samples[at] / 32768.0f;
    check(leanlstm_stream_run(stream, inputs, input_count, outputs, output_count));
    require(outputs[0].type == LEANLSTM_FLOAT32, "the model's first output is no chance");
    printf("%.3f %.9g\n", (double)frame * FRAME / RATE, *(const float*)outputs[0].data);
  }
  fclose(file);
  leanlstm_stream_free(stream);
  leanlstm_model_free(model);
  return 0;
}
