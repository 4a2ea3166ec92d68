#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fflush(stdout);
  fprintf(stderr, "muon-train: %s\n", message);
  _Exit(EXIT_FAILURE);  // Not exit(): other ranks' threads may still be running.
}

void* allocate(size_t count, size_t size) {
  void* memory = calloc(count > 0 ? count : 1, size);
  if (memory == NULL) fail("out of memory");
  return memory;
}

uint32_t random_next(uint64_t* state) {
  // A linear congruential generator, of which only the high bits are random enough.
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return (uint32_t)(*state >> 32);
}

float random_signed(uint64_t* state) { return (float)(random_next(state) >> 8) * 0x1p-23F - 1; }
