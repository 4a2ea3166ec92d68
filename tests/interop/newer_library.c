// Stands in front of libmuon and plays a later version, whose enums have values that no binding
// knows.
#include <dlfcn.h>
#include <muon.h>

enum { kNewValue = 99 };

// The real library's function.
#define REAL(name) (__extension__(__typeof__(&(name))) dlsym(RTLD_NEXT, #name))

int32_t muon_version(void) { return REAL(muon_version)() + 1000; }

const char* muon_status_name(muon_status status) {
  return status == kNewValue ? "MUON_ERROR_NEWER" : REAL(muon_status_name)(status);
}

muon_status muon_mesh_abort(muon_mesh* mesh) {
  REAL(muon_mesh_abort)(mesh);
  return kNewValue;
}

muon_status muon_optimizer_get_info(const muon_optimizer* optimizer, muon_optimizer_info* info) {
  const muon_status status = REAL(muon_optimizer_get_info)(optimizer, info);
  info->precision = kNewValue;
  return status;
}

muon_status muon_optimizer_get_matrix_info(const muon_optimizer* optimizer, int32_t matrix,
                                           muon_matrix_info* info) {
  const muon_status status = REAL(muon_optimizer_get_matrix_info)(optimizer, matrix, info);
  info->strategy = kNewValue;
  return status;
}

muon_status muon_optimizer_get_state(muon_optimizer* optimizer, int32_t param, muon_role role,
                                     muon_tensor* tensor) {
  const muon_status status = REAL(muon_optimizer_get_state)(optimizer, param, role, tensor);
  tensor->dtype = kNewValue;
  return status;
}

muon_status muon_optimizer_step(muon_optimizer* optimizer, const muon_step_desc* desc,
                                muon_step_stats* stats) {
  const muon_status status = REAL(muon_optimizer_step)(optimizer, desc, stats);
  stats->outcomes[0] = kNewValue;
  return status;
}
