// A C program linked to libmuon.a.
#include <stdlib.h>

#include "step_check.h"

int main(void) {
  const EntryPoints muon = {muon_last_error,     muon_param_desc_init,  muon_optimizer_desc_init,
                            muon_tensor_init,    muon_step_desc_init,   muon_optimizer_create,
                            muon_optimizer_step, muon_optimizer_destroy};
  check_steps(&muon);
  return EXIT_SUCCESS;
}
