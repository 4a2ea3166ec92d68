// One rank's training loop.
#ifndef TRAIN_TRAIN_H_
#define TRAIN_TRAIN_H_

#include <muon.h>

#include "options.h"
#include "text.h"

// Trains two copies of the model on the same examples, one with Muon and one with AdamW. Every rank
// of the mesh calls it, and rank 0 prints.
void train(muon_mesh* mesh, const Options* options, const Text* text);

#endif  // TRAIN_TRAIN_H_
