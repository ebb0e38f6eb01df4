/* Counts each allocation and each lock of the program. It needs glibc. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <leanlstm.h>
#include <pthread.h>
#include <stdio.h>

static long events;

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);

void* malloc(size_t size) { return ++events, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return ++events, __libc_calloc(count, size); }
void* realloc(void* old, size_t size) { return ++events, __libc_realloc(old, size); }
void* aligned_alloc(size_t alignment, size_t size) { return ++events, __libc_memalign(alignment, size); }
void free(void* old) { events += old != NULL, __libc_free(old); }

int pthread_mutex_lock(pthread_mutex_t* mutex) {
  int (*lock)(pthread_mutex_t*) = (int (*)(pthread_mutex_t*))dlsym(RTLD_NEXT, "pthread_mutex_lock");
  return ++events, lock(mutex);
}
