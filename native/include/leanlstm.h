/* Runs a saved leanlstm.Model from C or C++.
 *
 * No function aborts, prints or throws. One that can fail returns a status, and leanlstm_error_message says why.
 * Any number of threads may share a model. A stream is for one thread at a time. A call runs on its caller's thread,
 * unless the model was loaded for more.
 */
#ifndef LEANLSTM_H
#define LEANLSTM_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(LEANLSTM_EXPORTS)
#define LEANLSTM_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define LEANLSTM_API __attribute__((visibility("default")))
#else
#define LEANLSTM_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* It changes only if a program that was built with an earlier header could no longer run. */
#define LEANLSTM_ABI_VERSION 1
#define LEANLSTM_MAX_RANK 8

typedef enum leanlstm_status {
  LEANLSTM_OK = 0,
  LEANLSTM_INVALID_ARGUMENT = 1, /* such as a null pointer, a wrong shape, or an id outside its table */
  LEANLSTM_CANNOT_READ = 2,      /* the operating system cannot open or read the file */
  LEANLSTM_INVALID_FILE = 3,     /* it is damaged, too new, past a limit, or no saved Model */
  LEANLSTM_OUT_OF_MEMORY = 4,
  LEANLSTM_INTERNAL_ERROR = 5
} leanlstm_status;

/* The values of a tensor's `type`. A bool takes one byte. */
enum { LEANLSTM_FLOAT32 = 1, LEANLSTM_INT32 = 2, LEANLSTM_INT64 = 3, LEANLSTM_BOOL = 4 };

/* An array in row-major order, without gaps. It does not own its data. */
typedef struct leanlstm_tensor {
  const void* data;
  int32_t type;
  int32_t rank;
  int64_t shape[LEANLSTM_MAX_RANK];
} leanlstm_tensor;

/* An input or an output of a model. */
typedef struct leanlstm_port {
  const char* name; /* UTF-8 */
  int32_t type;
  int32_t rank;                     /* -1 if unknown */
  int64_t shape[LEANLSTM_MAX_RANK]; /* -1 for an open size */
  int32_t state; /* the input that this output feeds in a stream, or the output that feeds this input; else -1 */
} leanlstm_port;

typedef struct leanlstm_model leanlstm_model;
typedef struct leanlstm_stream leanlstm_stream;

/* Of the library that is running. */
LEANLSTM_API int32_t leanlstm_abi_version(void);
/* Why this thread's latest failed call failed. The text is UTF-8, and lasts until the thread's next failure. */
LEANLSTM_API const char* leanlstm_error_message(void);

/* Both check the whole file, and keep nothing of the caller's. A failure sets *model to NULL.
 * On Windows, a path is in UTF-8. */
LEANLSTM_API leanlstm_status leanlstm_load(const char* path, leanlstm_model** model);
LEANLSTM_API leanlstm_status leanlstm_load_bytes(const void* bytes, size_t size, leanlstm_model** model);
/* The same for a model whose large calls use up to so many threads. Such a call may lock, and start those threads. */
LEANLSTM_API leanlstm_status leanlstm_load_for_threads(const char* path, int32_t threads, leanlstm_model** model);
LEANLSTM_API leanlstm_status leanlstm_load_bytes_for_threads(const void* bytes, size_t size, int32_t threads,
                                                             leanlstm_model** model);
/* Takes NULL too. The model's streams go on working. */
LEANLSTM_API void leanlstm_model_free(leanlstm_model* model);

/* The checksum of its file, as 64 hexadecimal digits. It lasts as long as the model. */
LEANLSTM_API const char* leanlstm_model_digest(const leanlstm_model* model);

/* The name of the instruction set that its kernels use, such as "avx2". */
LEANLSTM_API const char* leanlstm_model_instruction_set(const leanlstm_model* model);

LEANLSTM_API size_t leanlstm_input_count(const leanlstm_model* model);
LEANLSTM_API size_t leanlstm_output_count(const leanlstm_model* model);
/* NULL past the last one. A port lasts as long as its model. */
LEANLSTM_API const leanlstm_port* leanlstm_input(const leanlstm_model* model, size_t index);
LEANLSTM_API const leanlstm_port* leanlstm_output(const leanlstm_model* model, size_t index);

/* Takes a tensor for each input, in order, and fills one in for each output. The outputs' data belongs to the library,
 * and lasts until this thread's next leanlstm_run, to which it may be an input. */
LEANLSTM_API leanlstm_status leanlstm_run(const leanlstm_model* model, const leanlstm_tensor* inputs,
                                          size_t input_count, leanlstm_tensor* outputs, size_t output_count);

/* A stream carries the model's state, if it has any, from call to call. That starts as zeros, with 1 for open sizes. */
LEANLSTM_API leanlstm_status leanlstm_stream_open(const leanlstm_model* model, leanlstm_stream** stream);
/* As leanlstm_run, but a state input that is left all zero, as by `= {0}`, is the stream's own. The outputs' data lasts
 * until the stream is next run or is freed. A failure leaves the state as it was.
 *
 * A call allocates and locks only if it fails, or if its shapes are new to the stream, which remembers the latest 32.
 */
LEANLSTM_API leanlstm_status leanlstm_stream_run(leanlstm_stream* stream, const leanlstm_tensor* inputs,
                                                 size_t input_count, leanlstm_tensor* outputs, size_t output_count);
/* After it, no leanlstm_stream_run of this stream allocates or locks for a block up to the size of this one. It takes
 * inputs as that does, and leaves the state as it is. The block's length is their largest open size, at most 65,536. */
LEANLSTM_API leanlstm_status leanlstm_stream_reserve(leanlstm_stream* stream, const leanlstm_tensor* inputs,
                                                     size_t input_count);
/* One call of each of some streams of the model, which is much faster than calling each. The outputs have a new first
 * axis, with a row for each stream. So has each input, unless it goes to all, or is state and left all zero. The
 * outputs' data lasts until this thread's next leanlstm_step. A failure leaves every state as it was. */
LEANLSTM_API leanlstm_status leanlstm_step(const leanlstm_model* model, leanlstm_stream* const* streams,
                                           size_t stream_count, const leanlstm_tensor* inputs, size_t input_count,
                                           leanlstm_tensor* outputs, size_t output_count);
/* Fills in a tensor for each input that is state, and all zero for the others. The data lasts until the state changes.
 */
LEANLSTM_API leanlstm_status leanlstm_stream_state(const leanlstm_stream* stream, leanlstm_tensor* inputs,
                                                   size_t input_count);
/* A new stream that goes on from such a state, which may be another process's. `digest` is that of the model that it
 * came from, and must be this one's. */
LEANLSTM_API leanlstm_status leanlstm_stream_resume(const leanlstm_model* model, const char* digest,
                                                    const leanlstm_tensor* inputs, size_t input_count,
                                                    leanlstm_stream** stream);
/* Sets the state to zeros. It neither allocates nor locks. */
LEANLSTM_API leanlstm_status leanlstm_stream_reset(leanlstm_stream* stream);
/* A new stream, which goes on from the same state by itself. */
LEANLSTM_API leanlstm_status leanlstm_stream_copy(const leanlstm_stream* stream, leanlstm_stream** copy);
/* Takes NULL too. */
LEANLSTM_API void leanlstm_stream_free(leanlstm_stream* stream);

#ifdef __cplusplus
}
#endif

#endif
