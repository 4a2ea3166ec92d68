#include "src/devices/cuda/blas.hpp"

#include <algorithm>
#include <type_traits>

#include "src/devices/cuda/cublaslt_abi.hpp"
#include "src/devices/cuda/shared_library.hpp"

namespace muon::cuda {
namespace {

struct BlasApi {
  SharedLibrary library{cublaslt_search()};
  MUON_IMPORT(cublasLtGetVersion);
  MUON_IMPORT(cublasLtGetStatusName);
  MUON_IMPORT(cublasLtCreate);
  MUON_IMPORT(cublasLtDestroy);
  MUON_IMPORT(cublasLtMatmulDescCreate);
  MUON_IMPORT(cublasLtMatmulDescSetAttribute);
  MUON_IMPORT(cublasLtMatmulDescDestroy);
  MUON_IMPORT(cublasLtMatrixLayoutCreate);
  MUON_IMPORT(cublasLtMatrixLayoutSetAttribute);
  MUON_IMPORT(cublasLtMatrixLayoutDestroy);
  MUON_IMPORT(cublasLtMatmulPreferenceCreate);
  MUON_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  MUON_IMPORT(cublasLtMatmulPreferenceDestroy);
  MUON_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  MUON_IMPORT(cublasLtMatmul);
};

// Never destroyed: a host may release its optimizers while the process ends.
const BlasApi& api() {
  static const BlasApi* const loaded = new BlasApi;
  return *loaded;
}

void check_blas(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? MUON_ERROR_OUT_OF_MEMORY : MUON_ERROR_DEVICE, call,
       " failed with ", api().cublasLtGetStatusName(status));
}

#define MUON_BLAS(call, ...) check_blas(api().call(__VA_ARGS__), #call)

struct Destroy {
  void operator()(cublasLtMatmulDesc_t it) const { api().cublasLtMatmulDescDestroy(it); }
  void operator()(cublasLtMatrixLayout_t it) const { api().cublasLtMatrixLayoutDestroy(it); }
  void operator()(cublasLtMatmulPreference_t it) const {
    api().cublasLtMatmulPreferenceDestroy(it);
  }
};

template <typename Handle>
using BlasDescriptor = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

cudaDataType type_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kF32:
      return CUDA_R_32F;
    case Dtype::kBf16:
      return CUDA_R_16BF;
    case Dtype::kF16:
      return CUDA_R_16F;
    case Dtype::kF64:
      break;
  }
  return CUDA_R_64F;
}

// cuBLASLt is column-major, so it sees each row-major matrix as its transpose.
BlasDescriptor<cublasLtMatrixLayout_t> layout_of(const GemmShape& shape, int64_t rows,
                                                 int64_t columns,
                                                 const GemmShape::Strides& strides) {
  cublasLtMatrixLayout_t layout = nullptr;
  MUON_BLAS(cublasLtMatrixLayoutCreate, &layout, type_of(shape.dtype), columns, rows, strides.row);
  BlasDescriptor<cublasLtMatrixLayout_t> owned(layout);
  if (shape.lanes > 1) {
    const auto lanes = static_cast<int32_t>(shape.lanes);
    MUON_BLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &lanes,
              sizeof lanes);
    MUON_BLAS(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
              &strides.lane, sizeof strides.lane);
  }
  return owned;
}

// What the heuristic is asked for, beside the shape.
struct HeuristicQuery {
  int32_t sm_target = 0;
  bool strict = true;  // Sums stay in fp32, whatever the algorithm or the environment.
};

// cuBLASLt computes D^T = op(B)^T op(A)^T, so our B is its first factor.
BlasDescriptor<cublasLtMatmulDesc_t> operation_of(const GemmShape& shape,
                                                  const HeuristicQuery& query) {
  // Pedantic mode rules out TF32 and emulation, whatever the environment asks for.
  const cublasComputeType_t compute =
      query.strict && shape.dtype == Dtype::kF32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDesc_t operation = nullptr;
  MUON_BLAS(cublasLtMatmulDescCreate, &operation, compute, CUDA_R_32F);
  BlasDescriptor<cublasLtMatmulDesc_t> owned(operation);
  const auto transform = [&](cublasLtMatmulDescAttributes_t factor, bool transposes) {
    const int32_t value = transposes ? CUBLAS_OP_T : CUBLAS_OP_N;
    MUON_BLAS(cublasLtMatmulDescSetAttribute, operation, factor, &value, sizeof value);
  };
  transform(CUBLASLT_MATMUL_DESC_TRANSA, shape.transposes_b);
  transform(CUBLASLT_MATMUL_DESC_TRANSB, shape.transposes_a);
  MUON_BLAS(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
            &query.sm_target, sizeof query.sm_target);
  return owned;
}

BlasDescriptor<cublasLtMatmulPreference_t> preferences(const HeuristicQuery& query) {
  cublasLtMatmulPreference_t preference = nullptr;
  MUON_BLAS(cublasLtMatmulPreferenceCreate, &preference);
  BlasDescriptor<cublasLtMatmulPreference_t> owned(preference);
  const uint64_t workspace = Blas::kWorkspaceBytes;
  MUON_BLAS(cublasLtMatmulPreferenceSetAttribute, preference,
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace);
  if (!query.strict) return owned;
  // The other ways to split the depth round their partial sums to 16 bits.
  const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  MUON_BLAS(cublasLtMatmulPreferenceSetAttribute, preference,
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes, sizeof schemes);
  return owned;
}

}  // namespace

struct Blas::Gemm {
  BlasDescriptor<cublasLtMatmulDesc_t> operation;
  BlasDescriptor<cublasLtMatrixLayout_t> a, b, d;
  cublasLtMatmulAlgo_t algorithm{};
};

std::string describe_blas() {
  const size_t version = api().cublasLtGetVersion();
  return concat("cuBLASLt ", version / 10000, ".", version / 100 % 100, ".", version % 100, " (",
                api().library.path_of("cublasLtMatmul"), ")");
}

Blas::Blas(int gpu, int32_t busy_sms, const Log& log)
    : gpu_(gpu), sm_target_(busy_sms > 0 ? free_sms(gpu, busy_sms) : 0), log_(log) {
  MUON_BLAS(cublasLtCreate, &handle_);
}

Blas::~Blas() {
  release_on(gpu_, [this] { api().cublasLtDestroy(handle_); });
}

const Blas::Gemm& Blas::plan(const GemmShape& shape) {
  if (const auto found = gemms_.find(shape); found != gemms_.end()) return *found->second;
  if (std::max({shape.rows, shape.columns, shape.depth}) > INT32_MAX) {
    refuse("a matrix has a side longer than cuBLASLt's limit of ", INT32_MAX);
  }
  auto gemm = std::make_unique<Gemm>();
  gemm->a = shape.transposes_a ? layout_of(shape, shape.depth, shape.rows, shape.a)
                               : layout_of(shape, shape.rows, shape.depth, shape.a);
  gemm->b = shape.transposes_b ? layout_of(shape, shape.columns, shape.depth, shape.b)
                               : layout_of(shape, shape.depth, shape.columns, shape.b);
  gemm->d = layout_of(shape, shape.rows, shape.columns, shape.d);

  const auto finds = [&](const HeuristicQuery& query) {
    gemm->operation = operation_of(shape, query);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = api().cublasLtMatmulAlgoGetHeuristic(
        handle_, gemm->operation.get(), gemm->b.get(), gemm->a.get(), gemm->d.get(), gemm->d.get(),
        preferences(query).get(), 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    check_blas(status, "cublasLtMatmulAlgoGetHeuristic");
    gemm->algorithm = best.algo;
    return found > 0 && best.state == CUBLAS_STATUS_SUCCESS;
  };
  // Each try asks for less, and the last for no more than cuBLASLt's defaults.
  if (!(sm_target_ > 0 && finds({.sm_target = sm_target_})) && !finds({})) {
    const std::string subject =
        concat(shape.lanes, " ", name_of(shape.dtype), " products of ", shape.rows, " x ",
               shape.depth, " by ", shape.depth, " x ", shape.columns);
    if (!finds({.strict = false})) {
      fail(MUON_ERROR_DEVICE, describe_blas(), " has no algorithm for ", subject);
    }
    log_.write(MUON_LOG_WARNING, "cuBLASLt has no algorithm for ", subject,
               " that is sure to keep its sums in fp32; using its default one");
  }
  return *gemms_.emplace(shape, std::move(gemm)).first->second;
}

void Blas::run(const Gemm& gemm, const GemmOperands& operands, std::byte* workspace,
               cudaStream_t stream) const {
  // With a beta of zero, C is not read.
  const float beta = operands.c != nullptr ? operands.beta : 0;
  const std::byte* c = operands.c != nullptr ? operands.c : operands.d;
  MUON_BLAS(cublasLtMatmul, handle_, gemm.operation.get(), &operands.alpha, operands.b,
            gemm.b.get(), operands.a, gemm.a.get(), &beta, c, gemm.d.get(), operands.d,
            gemm.d.get(), &gemm.algorithm, workspace, kWorkspaceBytes, stream);
}

}  // namespace muon::cuda
