// Takes steps through a table of entry points, however a client came by them.
#ifndef TESTS_ABI_STEP_CHECK_H_
#define TESTS_ABI_STEP_CHECK_H_

#include <muon.h>

typedef struct {
  const char* (*last_error)(void);
  muon_status (*param_desc_init)(muon_param_desc*, size_t);
  muon_status (*optimizer_desc_init)(muon_optimizer_desc*, size_t);
  muon_status (*tensor_init)(muon_tensor*, size_t);
  muon_status (*step_desc_init)(muon_step_desc*, size_t);
  muon_status (*optimizer_create)(muon_mesh*, const muon_optimizer_desc*, muon_optimizer**);
  muon_status (*optimizer_step)(muon_optimizer*, const muon_step_desc*, muon_step_stats*);
  void (*optimizer_destroy)(muon_optimizer*);
} EntryPoints;

// Ends the program with a failure unless the condition holds.
void require(int condition, const char* message);

// Requires steps with the default options to equal the same steps computed here in fp64, and bad
// input to come back as a status with a message.
void check_steps(const EntryPoints* muon);

#endif  // TESTS_ABI_STEP_CHECK_H_
