/* What both programs do: answer a number of calls on silence, and print what that cost. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WINDOW = 576, STATE = 256, RATE = 16000 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* getrusage would count the memory of the process that started this one. */
static long peak_kilobytes(void) {
  char line[256];
  long found = 0;
  FILE* status = fopen("/proc/self/status", "r");
  while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &found);
  fclose(status);
  return found;
}

static void report(float (*call)(void), int calls) {
  float chance = 0;
  const double start = now();
  for (int at = 0; at < calls; ++at) chance = call();
  printf("%g %ld %.9g\n", (now() - start) / calls, peak_kilobytes(), chance);
}
