#include "options.h"

#include <getopt.h>
#include <math.h>
#include <muon.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

static const Rule RULES[] = {
    {"muon", "Muon", MUON_PRESET_TORCH, 1},
    {"normuon", "NorMuon", MUON_PRESET_NORMUON, 1},
    {"adamuon", "AdaMuon", MUON_PRESET_TIMM_ADAMUON, 1},
    {"dion2", "Dion2", MUON_PRESET_DION2, 1},
    {"dion3", "Dion3", MUON_PRESET_DION3, 1},
    {"lion", "Lion", MUON_PRESET_LION, 0.1},
};

static const Iteration ITERATIONS[] = {{"preset", -1},
                                       {"jordan", MUON_TABLE_JORDAN},
                                       {"polar-express", MUON_TABLE_POLAR_EXPRESS},
                                       {"polar-switch", MUON_TABLE_POLAR_SWITCH}};

enum {
  RULE_COUNT = sizeof RULES / sizeof RULES[0],
  ITERATION_COUNT = sizeof ITERATIONS / sizeof ITERATIONS[0]
};

// Each rate is near the best of a sweep; examples/c/README.md has the method and the results.
static const Options DEFAULTS = {.replicas = 2,
                                 .shards = 2,
                                 .placement = MUON_PLACEMENT_SHARD,
                                 .placement_name = "shard",
                                 .rule = RULES,
                                 .iteration = ITERATIONS,
                                 .baseline = true,
                                 .seed = 1,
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
  printf("  --rule NAME      the hidden matrices' rule in the Muon run (%s):\n%18s", RULES[0].name,
         "");
  for (int i = 0; i < RULE_COUNT; ++i) printf(" %s", RULES[i].name);
  printf("\n  --iteration NAME how it orthogonalises (%s):\n%18s", ITERATIONS[0].name, "");
  for (int i = 0; i < ITERATION_COUNT; ++i) printf(" %s", ITERATIONS[i].name);
  printf(
      "\n  --cautious yes   cautious weight decay in the Muon run\n"
      "  --baseline no    leave out the AdamW run\n"
      "  --seed N         of the starting weights and the training examples (%d)\n",
      DEFAULTS.seed);
}

static int parse_count(const char* flag, const char* text) {
  char* end = NULL;
  const long count = strtol(text, &end, 10);
  if (*end != '\0' || count < 1 || count > 1000000) {
    fail("%s is '%s', but must be a whole number from 1 to 1000000", flag, text);
  }
  return (int)count;
}

static bool parse_switch(const char* flag, const char* text) {
  if (strcmp(text, "yes") != 0 && strcmp(text, "no") != 0) {
    fail("%s is '%s', but must be yes or no", flag, text);
  }
  return strcmp(text, "yes") == 0;
}

static const Rule* parse_rule(const char* text) {
  for (int i = 0; i < RULE_COUNT; ++i) {
    if (strcmp(text, RULES[i].name) == 0) return &RULES[i];
  }
  fail("--rule is '%s', but must be one that --help lists", text);
}

static const Iteration* parse_iteration(const char* text) {
  for (int i = 0; i < ITERATION_COUNT; ++i) {
    if (strcmp(text, ITERATIONS[i].name) == 0) return &ITERATIONS[i];
  }
  fail("--iteration is '%s', but must be one that --help lists", text);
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
                                        {"rule", required_argument, NULL, 'r'},
                                        {"iteration", required_argument, NULL, 'i'},
                                        {"cautious", required_argument, NULL, 'c'},
                                        {"baseline", required_argument, NULL, 'b'},
                                        {"seed", required_argument, NULL, 'S'},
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
        options.steps = parse_count("--steps", optarg);
        break;
      case 'M':
        options.muon_lr = parse_rate("--muon-lr", optarg);
        break;
      case 'A':
        options.adamw_lr = parse_rate("--adamw-lr", optarg);
        break;
      case 'r':
        options.rule = parse_rule(optarg);
        break;
      case 'i':
        options.iteration = parse_iteration(optarg);
        break;
      case 'c':
        options.cautious = parse_switch("--cautious", optarg);
        break;
      case 'b':
        options.baseline = parse_switch("--baseline", optarg);
        break;
      case 'S':
        options.seed = parse_count("--seed", optarg);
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
