// The command line.
#ifndef TRAIN_OPTIONS_H_
#define TRAIN_OPTIONS_H_

// The examples of one step, over all ranks.
enum { BATCH = 240 };

typedef struct {
  char** files;
  int file_count;
  int replicas;  // The sizes of the mesh's two axes.
  int shards;
  int placement;  // On the shard axis: MUON_PLACEMENT_SHARD, _OWNED or _REPLICATE.
  const char* placement_name;
  int steps;
  double muon_lr;
  double adamw_lr;
} Options;

// Ends the program after --help, and fails on a bad argument.
Options options_parse(int argc, char** argv);

#endif  // TRAIN_OPTIONS_H_
