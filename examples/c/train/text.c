#include "text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { PAGE = 128, PAGES_PER_CYCLE = 10, SHORTEST = PAGE * PAGES_PER_CYCLE };

// Far more than a run can use. Stopping here also lets the text come from an endless pipe.
enum { LONGEST = 64 << 20 };

static void append_file(Text* text, const char* path) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) fail("cannot open %s: %s", path, strerror(errno));
  text->size += fread(text->bytes + text->size, 1, LONGEST - text->size, file);
  if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
  fclose(file);
}

Text text_read(char* const* paths, int count) {
  Text text = {allocate(LONGEST, 1), 0};
  for (int i = 0; i < count; ++i) append_file(&text, paths[i]);
  if (text.size < SHORTEST) {
    fail("the text has %zu bytes, but training needs at least %d", text.size, SHORTEST);
  }
  return text;
}

static Split split_at(size_t position) {
  return position / PAGE % PAGES_PER_CYCLE == PAGES_PER_CYCLE - 1 ? HELD_OUT : TRAINING;
}

void text_sample(const Text* text, Split split, uint64_t* seed, Example* examples, int count) {
  for (int i = 0; i < count; ++i) {
    size_t position = 0;
    do {
      position = CONTEXT + random_next(seed) % (text->size - CONTEXT);
    } while (split_at(position) != split);
    memcpy(examples[i].context, text->bytes + position - CONTEXT, CONTEXT);
    examples[i].next = text->bytes[position];
  }
}
