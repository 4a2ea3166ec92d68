// Small things that every file of this example uses.
#ifndef TRAIN_SUPPORT_H_
#define TRAIN_SUPPORT_H_

#include <stddef.h>
#include <stdint.h>

// Prints the message and ends the program with a failure.
void fail(const char* format, ...) __attribute__((noreturn, format(printf, 1, 2)));

// Zeroed memory, released with free(). Fails if there is none.
void* allocate(size_t count, size_t size);

// The next number of the seeded sequence in `state`, the same on every machine.
uint32_t random_next(uint64_t* state);

// Uniform in [-1, 1).
float random_signed(uint64_t* state);

#endif  // TRAIN_SUPPORT_H_
