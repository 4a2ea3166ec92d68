// The training text, and examples drawn from it.
#ifndef TRAIN_TEXT_H_
#define TRAIN_TEXT_H_

#include <stddef.h>
#include <stdint.h>

#include "model.h"

typedef struct {
  uint8_t* bytes;  // Released with free().
  size_t size;
} Text;

// Every tenth page of the text is held out: no training example has one of its bytes to predict.
typedef enum { TRAINING, HELD_OUT } Split;

// Joins the files. Fails if one can't be read, or if they are too short to have both splits.
Text text_read(char* const* paths, int count);

// Draws `count` examples from one split, at places decided by `seed`, which it advances.
void text_sample(const Text* text, Split split, uint64_t* seed, Example* examples, int count);

#endif  // TRAIN_TEXT_H_
