// A persistent kernel around CUTLASS's TMA and wgmma main loop. One warp loads, and two warp groups
// multiply and store.
#include "kernels/cuda/hopper/symmetric.hpp"

// The main loop's header needs these before it.
// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/gemm/gemm.h>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
// clang-format on

#include "kernels/cuda/hopper/tiles.hpp"

// CuTe calls this one function of the driver directly. The plugin must load where there is no
// driver, so it has its own, which it does not export.
extern "C" CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

namespace muon::cuda::hopper {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kConsumerThreads = 2 * kGroupThreads;
constexpr int kBlockThreads = kGroupThreads + kConsumerThreads;
constexpr int kTileDepth = 64;
constexpr int kMaxSharedBytes = 227 << 10;

template <int kWidth, Dtype kDtype>
struct Config {
  using Element = std::conditional_t<kDtype == Dtype::kF16, cutlass::half_t, cutlass::bfloat16_t>;
  static constexpr int kCluster = kWidth / kBlockRows;
  static constexpr int kStages = kWidth == 256 ? 4 : 6;

  using TileShape = cute::Shape<cute::Int<kBlockRows>, cute::Int<kWidth>, cute::Int<kTileDepth>>;
  using Cluster = cute::Shape<cute::Int<kCluster>, cute::_1, cute::_1>;
  using Stride = cute::Stride<int64_t, cute::_1, int64_t>;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<Element, Element, float, TileShape>(),
      cute::Layout<cute::Shape<cute::_2, cute::_1, cute::_1>>{}));
  using Swizzled = cute::GMMA::Layout_K_SW128_Atom<Element>;
  using LoadRight =
      std::conditional_t<kCluster == 1, cute::SM90_TMA_LOAD, cute::SM90_TMA_LOAD_MULTICAST>;
  using Mainloop = cutlass::gemm::collective::CollectiveMma<
      cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<
          kStages, Cluster, cutlass::gemm::KernelTmaWarpSpecializedCooperative>,
      TileShape, Element, Stride, Element, Stride, Mma, cute::SM90_TMA_LOAD, Swizzled, void,
      cute::identity, LoadRight, Swizzled, void, cute::identity>;

  struct Shared {
    typename Mainloop::TensorStorage tensors;  // First: its swizzle repeats every 1,024 bytes.
    alignas(16) typename Mainloop::PipelineStorage pipeline;
    Slab slabs[kConsumerThreads / kWarpLanes];
  };

  struct Arguments {
    typename Mainloop::Params mainloop;
    Product product;
    TileMap map;
  };

  // Whether the epilogue finds each accumulator where CuTe says that it is.
  static constexpr bool layouts_agree() {
    for (int thread = 0; thread < kGroupThreads; thread += 3) {
      for (int index = 0; index < kWidth / 2; index += 7) {
        const int lane = thread % kWarpLanes;
        const int row = thread / kWarpLanes * kWarpRows + accumulator_row(lane, index);
        if (typename Mma::AtomLayoutC_TV{}(thread, index) !=
            row + 64 * accumulator_column(lane, index)) {
          return false;
        }
      }
    }
    return true;
  }
};

struct GpuWarp {
  template <typename Value>
  struct Private {
    Value value;
    MUON_DEVICE Value& operator[](int /*lane*/) { return value; }
  };

  template <typename Body>
  MUON_DEVICE void each(const Body& body) const {
    body(static_cast<int>(threadIdx.x % kWarpLanes));
    __syncwarp();
  }
};

template <int kWidth, Dtype kDtype>
__global__ void __launch_bounds__(kBlockThreads, 1)
    symmetric_product(const __grid_constant__
                      typename Config<kWidth, kDtype>::Arguments arguments) {
  using Own = Config<kWidth, kDtype>;
  using Mainloop = typename Own::Mainloop;
  using Pipeline = typename Mainloop::MainloopPipeline;
  extern __shared__ __align__(1024) unsigned char storage[];
  auto& shared = *reinterpret_cast<typename Own::Shared*>(storage);

  const int warp = cutlass::canonical_warp_idx_sync();
  const bool consumes = cutlass::canonical_warp_group_idx() > 0;
  if (warp == 0 && cute::elect_one_sync()) Mainloop::prefetch_tma_descriptors(arguments.mainloop);

  typename Pipeline::Params roles;
  if (warp == 0) roles.role = Pipeline::ThreadCategory::Producer;
  if (consumes) roles.role = Pipeline::ThreadCategory::Consumer;
  roles.is_leader = threadIdx.x % kGroupThreads == 0;
  roles.num_consumers = kConsumerThreads;
  roles.transaction_bytes = Mainloop::TmaTransactionBytes;
  Pipeline pipeline(shared.pipeline, roles, typename Own::Cluster{});
  // Every block that will signal these barriers must see them initialised.
  if constexpr (Own::kCluster > 1) {
    cute::cluster_sync();
  } else {
    __syncthreads();
  }

  Mainloop mainloop;
  const Product& product = arguments.product;
  const auto n = static_cast<int32_t>(product.n);
  const auto depth = static_cast<int32_t>(product.depth);
  const int steps = (depth + kTileDepth - 1) / kTileDepth;

  if (!consumes) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp != 0) return;
    const auto factors = mainloop.load_init(
        cute::make_shape(n, n, depth, static_cast<int32_t>(product.lanes)), arguments.mainloop);
    auto state = cutlass::make_producer_start_state<Pipeline>();
    arguments.map.for_tiles(blockIdx.x, [&](const BlockTile& tile) {
      mainloop.load(arguments.mainloop, pipeline, state, factors,
                    cute::make_coord(tile.row, tile.column, cute::_, tile.lane),
                    cute::make_coord_iterator(cute::shape<3>(cute::get<0>(factors))), steps,
                    threadIdx.x, blockIdx.x % Own::kCluster, shared.tensors);
      state.advance(steps);
    });
    // Keeps this block's barriers alive until the cluster's consumers are done with them.
    mainloop.load_tail(pipeline, state);
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    const int own_warp = warp - kGroupThreads / kWarpLanes;
    typename Mainloop::PipelineState state;
    arguments.map.for_tiles(blockIdx.x, [&](const BlockTile& tile) {
      auto sums = cute::partition_fragment_C(typename Own::Mma{},
                                             cute::take<0, 2>(typename Own::TileShape{}));
      static_assert(decltype(cute::size(sums))::value == kWidth / 2);
      mainloop.mma(pipeline, state, sums, steps, threadIdx.x - kGroupThreads, shared.tensors,
                   arguments.mainloop);
      mainloop.mma_tail(pipeline, state, steps);
      cute::warpgroup_fence_operand(sums);
      state.advance(steps);
      GpuWarp lanes;
      Epilogue<kWidth, kDtype>(product, tile, own_warp)
          .run(lanes, shared.slabs[own_warp], [&](int /*lane*/, int index) { return sums(index); });
    });
  }
}

template <int kWidth, Dtype kDtype>
Launcher bind_as(const Product& product, int multiprocessors) {
  using Own = Config<kWidth, kDtype>;
  using Element = typename Own::Element;
  constexpr int kSharedBytes = sizeof(typename Own::Shared);
  static_assert(kSharedBytes <= kMaxSharedBytes && Own::layouts_agree());

  const void* entry = reinterpret_cast<const void*>(&symmetric_product<kWidth, kDtype>);
  if (cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes) !=
      cudaSuccess) {
    return {};
  }
  const auto stride_of = [](const Matrices& matrices) {
    return typename Own::Stride{matrices.row_stride, {}, matrices.lane_bytes / 2};
  };
  const auto n = static_cast<int32_t>(product.n);
  const auto shape = cute::make_shape(n, n, static_cast<int32_t>(product.depth),
                                      static_cast<int32_t>(product.lanes));
  const typename Own::Mainloop::Arguments factors{
      reinterpret_cast<const Element*>(product.left.data), stride_of(product.left),
      reinterpret_cast<const Element*>(product.right.data), stride_of(product.right)};
  const typename Own::Arguments arguments{
      Own::Mainloop::to_underlying_arguments(shape, factors, nullptr), product,
      TileMap::of(product.n, product.lanes, kWidth, multiprocessors)};

  return [entry, arguments](cudaStream_t stream) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {Own::kCluster, 1, 1};
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(arguments.map.blocks());
    config.blockDim = dim3(kBlockThreads);
    config.dynamicSmemBytes = kSharedBytes;
    config.stream = stream;
    config.attrs = &cluster;
    config.numAttrs = 1;
    void* pointers[] = {const_cast<typename Own::Arguments*>(&arguments)};
    return cudaLaunchKernelExC(&config, entry, pointers);
  };
}

}  // namespace

bool is_built() { return true; }

Launcher bind(const Product& product, int width, int multiprocessors) {
  if (product.target.dtype == Dtype::kF16) {
    return width == 256 ? bind_as<256, Dtype::kF16>(product, multiprocessors)
                        : bind_as<128, Dtype::kF16>(product, multiprocessors);
  }
  return width == 256 ? bind_as<256, Dtype::kBf16>(product, multiprocessors)
                      : bind_as<128, Dtype::kBf16>(product, multiprocessors);
}

}  // namespace muon::cuda::hopper
