#include "options.h"

#include <getopt.h>
#include <math.h>
#include <muon.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

// Each rate is the best of a sweep; examples/c/README.md has the method and the results.
static const Options DEFAULTS = {.replicas = 2,
                                 .shards = 2,
                                 .placement = MUON_PLACEMENT_SHARD,
                                 .placement_name = "shard",
                                 .steps = 320,
                                 .muon_lr = 0.016,
                                 .adamw_lr = 0.008};

static void print_help(void) {
  printf(
      "Usage: muon-train [OPTIONS] FILE...\n"
      "Trains a byte-level language model on the files' text, once with Muon and once with AdamW.\n"
      "Ranks are threads, or processes when started by mpiexec.\n\n"
      "  --mesh RxS       R replicas of S shards (%dx%d)\n"
      "  --placement P    what a replica's ranks hold: shard (some rows of every matrix),\n"
      "                   owned (some whole matrices) or replicate (everything) (%s)\n"
      "  --steps N        steps of %d examples (%d)\n"
      "  --muon-lr RATE   the peak learning rate of the Muon run (%g)\n"
      "  --adamw-lr RATE  the peak learning rate of the AdamW run (%g)\n",
      DEFAULTS.replicas, DEFAULTS.shards, DEFAULTS.placement_name, BATCH, DEFAULTS.steps,
      DEFAULTS.muon_lr, DEFAULTS.adamw_lr);
}

static int parse_steps(const char* text) {
  char* end = NULL;
  const long steps = strtol(text, &end, 10);
  if (*end != '\0' || steps < 1 || steps > 1000000) {
    fail("--steps is '%s', but must be a whole number from 1 to 1000000", text);
  }
  return (int)steps;
}

static double parse_rate(const char* flag, const char* text) {
  char* end = NULL;
  const double rate = strtod(text, &end);
  if (*end != '\0' || !isfinite(rate) || rate <= 0) {
    fail("%s is '%s', but must be a positive number", flag, text);
  }
  return rate;
}

static void parse_mesh(const char* text, Options* options) {
  char* end = NULL;
  const long replicas = strtol(text, &end, 10);
  const long shards = *end == 'x' ? strtol(end + 1, &end, 10) : 0;
  if (*end != '\0' || replicas < 1 || shards < 1) {
    fail("--mesh is '%s', but must be two sizes, such as 2x2 or 1x3", text);
  }
  if (replicas > BATCH || shards > BATCH || BATCH % (replicas * shards) != 0) {
    fail("--mesh is '%s', but the number of ranks must divide the batch of %d", text, BATCH);
  }
  options->replicas = (int)replicas;
  options->shards = (int)shards;
}

static int parse_placement(const char* text) {
  if (strcmp(text, "shard") == 0) return MUON_PLACEMENT_SHARD;
  if (strcmp(text, "owned") == 0) return MUON_PLACEMENT_OWNED;
  if (strcmp(text, "replicate") == 0) return MUON_PLACEMENT_REPLICATE;
  fail("--placement is '%s', but must be shard, owned or replicate", text);
}

Options options_parse(int argc, char** argv) {
  static const struct option flags[] = {{"mesh", required_argument, NULL, 'm'},
                                        {"placement", required_argument, NULL, 'p'},
                                        {"steps", required_argument, NULL, 's'},
                                        {"muon-lr", required_argument, NULL, 'M'},
                                        {"adamw-lr", required_argument, NULL, 'A'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  Options options = DEFAULTS;
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
    switch (flag) {
      case 'm':
        parse_mesh(optarg, &options);
        break;
      case 'p':
        options.placement = parse_placement(optarg);
        options.placement_name = optarg;
        break;
      case 's':
        options.steps = parse_steps(optarg);
        break;
      case 'M':
        options.muon_lr = parse_rate("--muon-lr", optarg);
        break;
      case 'A':
        options.adamw_lr = parse_rate("--adamw-lr", optarg);
        break;
      case 'h':
        print_help();
        exit(EXIT_SUCCESS);
      default:
        fail("--help lists the options");
    }
  }
  options.files = argv + optind;
  options.file_count = argc - optind;
  if (options.file_count == 0) fail("name at least one text file to train on, or ask for --help");
  return options;
}
