/**
 * @file muon.h
 * MeshMuon: the Muon optimizer for sharded models, behind a C ABI.
 *
 * Rules that hold for every call:
 *
 * - **Errors.** A call returns a ::muon_status. After a failure, muon_last_error() names the
 *   parameter, the cause and the fix.
 * - **Structs** start with `struct_size`, also where the library fills them in. Use the `_init`
 *   function, then set the fields you need. `{sizeof x, .field = value}` does the same, since zero
 *   is the default everywhere but in ::muon_group_desc and muon_mesh_desc::device_index. In an
 *   array, every element has the same `struct_size`. Never name a `reserved` field.
 * - **Growth.** Later versions add functions, enum values, and fields at the end of structs. They
 *   take a missing field as zero. A field that this library does not know must be zero. Expect
 *   values that you do not know in what the library reports. What 1.0 lacks is marked with its
 *   version, as "Since 1.1."; the mark on a struct or an enum covers all its members.
 * - **Ownership.** Descriptions, strings and arrays are copied before a call returns. The data that
 *   a ::muon_tensor points to is borrowed, until the step or request that uses it is done. So are
 *   a lent workspace, and callbacks with their `user` pointers, for as long as their comments say.
 * - **Handles** keep their parents alive, so they may be destroyed in any order. Destroying accepts
 *   NULL and never waits for a peer. Handles do not work in the child of a `fork`.
 * - **Threads.** Any call may come from any thread, unless its comment says otherwise. A handle
 *   must not be destroyed while another call is using that same handle.
 * - **Signals** never go to the library's threads, and never cut a call short. A handler that
 *   interrupted a call on an optimizer gets ::MUON_ERROR_INVALID_STATE if it tries to step, save or
 *   load that optimizer.
 * - **Collective** calls are made by every rank of the mesh, in the same order. Bad input on one
 *   rank is reported on all of them, and changes nothing. In a step or a bucket's collective, that
 *   rank's message gives the cause, and the others' name the parameter and that rank. A call with a
 *   NULL handle or result pointer, or one out of turn, is refused on its own rank alone and may be
 *   made again; the other ranks wait for it until the timeout.
 * - **Local** calls are those that other ranks need not make: all that don't say otherwise. Waiting
 *   for a step or a request is local, but lasts as long as the peers take.
 * - Shapes, strides and offsets count elements, not bytes. Dimensions and ranks count from 0.
 */
#ifndef MUON_H
#define MUON_H

#include <stddef.h>
#include <stdint.h>

/** Marks an exported function. */
#if defined(__GNUC__) && !defined(SWIG)
#define MUON_API __attribute__((visibility("default")))
#else
#define MUON_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/** @defgroup library Library
 *  Versions, errors, limits and tensors.
 *  @{ */

#define MUON_VERSION_MAJOR 1 /**< The ABI, and the soname. */
#define MUON_VERSION_MINOR 1 /**< Changes when something is added. */
#define MUON_VERSION_PATCH 0 /**< Changes with a fix. */

/** Input past a limit is refused at once. A tensor may also have at most 2^44 elements, and a mesh
 *  1,024 threads. Later versions may raise a limit. */
enum muon_limits {
  MUON_MAX_RANKS = 65536,      /**< Ranks in a mesh. */
  MUON_MAX_AXES = 16,          /**< Axes of a mesh. */
  MUON_MAX_DIMS = 8,           /**< Dimensions of a tensor. */
  MUON_MAX_PARAMS = 1048576,   /**< Parameters, groups or bucket descriptions in an optimizer. */
  MUON_MAX_MATRICES = 4194304, /**< Matrices in an optimizer. */
  MUON_MAX_BOXES = 65536,      /**< Explicit boxes, sections or heads of one parameter. */
  MUON_MAX_NAME = 1024,        /**< Bytes in a name or a pattern. */
  MUON_MAX_NS_STEPS = 64,      /**< Newton-Schulz steps, and rows of a coefficient table. */
  MUON_NCCL_ID_BYTES = 128     /**< Size of an NCCL unique id. */
};

/** The result of a call: one of ::muon_status_values. */
typedef int32_t muon_status;
/** Values of ::muon_status. */
enum muon_status_values {
  MUON_OK = 0,                     /**< Success. */
  MUON_ERROR_INVALID_ARGUMENT = 1, /**< Bad input, on this rank or another. Nothing changed. */
  MUON_ERROR_MISMATCH = 2,         /**< Ranks disagree about something that they must share. */
  MUON_ERROR_INVALID_STATE = 3,    /**< The call cannot be made now. Nothing changed. */
  MUON_ERROR_UNAVAILABLE = 4,      /**< It needs a plugin, driver, device or newer library. */
  MUON_ERROR_OUT_OF_MEMORY = 5,    /**< Memory or threads ran out. */
  MUON_ERROR_TIMEOUT = 6,          /**< A peer did not answer in time. */
  MUON_ERROR_TRANSPORT = 7,        /**< Communication failed, or a peer is gone. */
  MUON_ERROR_DEVICE = 8,           /**< The device reported an error. */
  MUON_ERROR_ABORTED = 9,          /**< The mesh was aborted, or a running step was destroyed. */
  MUON_ERROR_IO = 10,              /**< A file could not be read or written. */
  MUON_ERROR_CORRUPT = 11,         /**< A checkpoint is damaged. */
  MUON_ERROR_INTERNAL = 12         /**< A fault in the library. */
};

/** An element type: one of ::muon_dtype_values. */
typedef int32_t muon_dtype;
/** Values of ::muon_dtype. */
enum muon_dtype_values {
  MUON_DTYPE_DEFAULT = 0, /**< fp32, unless the field says otherwise. */
  MUON_DTYPE_F32 = 1,     /**< IEEE single precision. */
  MUON_DTYPE_BF16 = 2,    /**< bfloat16. */
  MUON_DTYPE_F16 = 3      /**< IEEE half precision. */
};

/** What a tensor is to its parameter: one of ::muon_role_values. */
typedef int32_t muon_role;
/** Values of ::muon_role. Unless stated, a tensor has the shape of this rank's shard. Each has its
 *  own strides, except that a parameter's momentum, variance and master share theirs. */
enum muon_role_values {
  MUON_ROLE_WEIGHT = 0,   /**< The weight. Updated in place, unless there is an update tensor. */
  MUON_ROLE_GRAD = 1,     /**< The gradient. A step only reads it, and skips a parameter without. */
  MUON_ROLE_MOMENTUM = 2, /**< The momentum, or AdamW's first moment. */
  MUON_ROLE_VARIANCE = 3, /**< AdamW's or AdaMuon's second moment. */
  /** The fp32 master weight. An element that no longer rounds to its weight is reset to the weight,
   *  so it needs no initial value, and follows a weight that the caller overwrites. */
  MUON_ROLE_MASTER = 4,
  /** Receives the amount to add to the weight (zero if the parameter is skipped). The weight is
   *  then only read, and is needed only for weight decay and QK-clip. */
  MUON_ROLE_UPDATE = 5,
  /** For QK-clip: the largest attention logit of each query head, dense fp32, `[heads]` or
   *  `[batch..., heads]`. The maximum over ranks is used; give 0 for a head not seen here. */
  MUON_ROLE_LOGITS = 6,
  MUON_ROLE_FULL_WEIGHT = 7, /**< The unsharded weight that muon_bucket_unshard() writes. */
  MUON_ROLE_FULL_GRAD = 8,   /**< The unsharded gradient that muon_bucket_reduce() reads. */
  /** NorMuon's and Dion3's second moment: dense fp32, laid out as ::MUON_STATE_PER_NEURON says.
   *  Since 1.1. */
  MUON_ROLE_NEURON_VARIANCE = 9
};

/** The caller's memory, on the mesh's device. Calls take an array of these, in any order. On the
 *  CPU it may lie at any address; on a GPU, at a multiple of its element's size. */
typedef struct muon_tensor {
  uint32_t struct_size;   /**< `sizeof(muon_tensor)`. */
  int32_t param;          /**< The parameter's index, in the order of its description. */
  muon_role role;         /**< What the tensor is to that parameter. */
  muon_dtype dtype;       /**< The element type. */
  void* data;             /**< The first element. NULL is the same as leaving the tensor out. */
  const int64_t* shape;   /**< `ndim` sizes, checked against the placement. NULL: as expected. */
  const int64_t* strides; /**< `ndim` strides, of any sign. NULL: dense and row-major. */
  int32_t ndim;           /**< The length of `shape` and `strides`. */
  int32_t reserved;       /**< Zero. */
} muon_tensor;

/** Fills `size` bytes of `tensor` with the defaults: an fp32 weight of parameter 0. */
MUON_API muon_status muon_tensor_init(muon_tensor* tensor, size_t size);

/** The library's version, as major * 1000000 + minor * 1000 + patch. */
MUON_API int32_t muon_version(void);

/** The name of a status, such as "MUON_ERROR_TIMEOUT". The string is static. */
MUON_API const char* muon_status_name(muon_status status);

/** The message of this thread's latest failed call, valid until its next one. Never NULL. */
MUON_API const char* muon_last_error(void);

/**
 * Describes the devices, transports and kernels found, and why any is missing. Opens the plugins.
 * @param json Receives JSON that is valid until this thread calls the function again.
 */
MUON_API muon_status muon_library_info_json(const char** json);

/** @} */

/** @defgroup mesh Mesh
 *  Ranks arranged on named axes, with this rank's device and transport.
 *  @{ */

/** Named axes with sizes. Ranks are numbered row-major: the last axis changes fastest. */
typedef struct muon_mesh muon_mesh;

/** Where the arithmetic runs: one of ::muon_device_values. */
typedef int32_t muon_device;
/** Values of ::muon_device. */
enum muon_device_values {
  MUON_DEVICE_CPU = 0, /**< The host. */
  MUON_DEVICE_CUDA = 1 /**< An NVIDIA GPU, through a plugin. */
};

/** How ranks reach each other: one of ::muon_transport_values. */
typedef int32_t muon_transport;
/** Values of ::muon_transport. */
enum muon_transport_values {
  /** Ranks in one process; see muon_mesh_create_threads(). A single rank needs no more. */
  MUON_TRANSPORT_THREADS = 0,
  /** `MPI_COMM_WORLD`. MPI is started if need be, and then ended by muon_mesh_shutdown(). */
  MUON_TRANSPORT_MPI_WORLD = 1,
  MUON_TRANSPORT_MPI = 2,      /**< The communicator in muon_mesh_desc::mpi_comm. */
  MUON_TRANSPORT_NCCL = 3,     /**< NCCL, from a unique id or a borrowed communicator. */
  MUON_TRANSPORT_CALLBACK = 4, /**< The host's own communication; see ::muon_callbacks. */
  /** No transport and no device: optimizers can be planned and read, but not stepped. */
  MUON_TRANSPORT_PLAN_ONLY = 5
};

/** One transfer of an exchange, in host memory. The library gives arrays of it: it never grows. */
typedef struct muon_message {
  uint32_t struct_size; /**< `sizeof(muon_message)`. */
  int32_t peer;         /**< The other rank, never this one. */
  void* data;           /**< The bytes to send, or where to receive them. */
  int64_t bytes;        /**< Their number, which is positive and the same at both ends. */
} muon_message;

/** Transfers that must all be started before any is waited for. The library fills this in. */
typedef struct muon_exchange {
  uint32_t struct_size;         /**< `sizeof(muon_exchange)`. */
  int32_t tag;                  /**< 0 to 2^30 - 1. Transfers match by peer, tag and order. */
  const muon_message* sends;    /**< At most one for each peer. */
  const muon_message* receives; /**< At most one for each peer. */
  int32_t num_sends;            /**< The length of `sends`. */
  int32_t num_receives;         /**< The length of `receives`. */
  int64_t timeout_ms;           /**< The callback must give up after this long. */
  char* error;                  /**< Where a failing callback may write a message. */
  int64_t error_capacity;       /**< The bytes at `error`, the terminator included. */
} muon_exchange;

/**
 * Carries out an exchange and returns when it is complete. Returns ::MUON_OK, ::MUON_ERROR_TIMEOUT
 * or ::MUON_ERROR_TRANSPORT. It is called from the library's threads as well as the caller's, at
 * the same time for different tags, and must not call the library.
 */
typedef muon_status (*muon_exchange_fn)(void* user, const muon_exchange* exchange);

/** Tells the host something about its `user` pointer. */
typedef void (*muon_notify_fn)(void* user);

/** The communication that a host framework lends. muon_mesh_create() takes it over even if it then
 *  fails, unless a `struct_size` is wrong: `release` is called exactly once. */
typedef struct muon_callbacks {
  uint32_t struct_size;      /**< `sizeof(muon_callbacks)`. */
  int32_t reserved;          /**< Zero. */
  void* user;                /**< Passed to each function. */
  muon_exchange_fn exchange; /**< Required. */
  muon_notify_fn abort;      /**< Optional: make running exchanges return. From any thread. */
  muon_notify_fn release;    /**< Optional: called once, when `user` is no longer needed. */
} muon_callbacks;

/** Fills `size` bytes of `callbacks` with the defaults. */
MUON_API muon_status muon_callbacks_init(muon_callbacks* callbacks, size_t size);

/** How much a log line matters. `MUON_LOG=warning`, `info` or `debug` prints to standard error. */
enum muon_log_level_values {
  /** A skipped step or parameter, or what muon_optimizer_next_warning() gives. */
  MUON_LOG_WARNING = 1,
  MUON_LOG_INFO = 2, /**< The plan, and the choice of kernels. */
  MUON_LOG_DEBUG = 3 /**< What each step ran, and how long it took. */
};

/** Receives one log line, from any thread, for as long as the mesh or anything made from it lives.
 *  It must not call the library. */
typedef void (*muon_log_fn)(void* user, int32_t level, const char* message);

/** Describes a mesh. The defaults give one rank on the CPU. */
typedef struct muon_mesh_desc {
  uint32_t struct_size;          /**< `sizeof(muon_mesh_desc)`. */
  int32_t num_axes;              /**< 0 for a single rank. */
  const char* const* axis_names; /**< Distinct names. */
  const int32_t* axis_sizes;     /**< With MPI, one may be -1: whatever the communicator leaves. */
  /** Bytes per second that a rank can send along each axis, for planning. NULL or 0: the bandwidth
   *  within a node or between nodes, by where the ranks are. */
  const double* axis_bandwidths;
  int32_t rank;             /**< This rank. MPI and a borrowed NCCL communicator know it already. */
  muon_device device;       /**< The device, or on a plan-only mesh the one to model. */
  int32_t device_index;     /**< Which GPU. -1: the calling thread's current one. */
  int32_t num_threads;      /**< CPU threads. 0: this rank's share of the cores it may use. */
  muon_transport transport; /**< How ranks reach each other. */
  int32_t mpi_comm;         /**< For ::MUON_TRANSPORT_MPI: `MPI_Comm_c2f(comm)`. Duplicated. */
  const void* nccl_id;      /**< For NCCL: what muon_nccl_unique_id() gave one rank. */
  void* nccl_comm;          /**< For NCCL, instead: an `ncclComm_t` that outlives this call. */
  const muon_callbacks* callbacks; /**< For ::MUON_TRANSPORT_CALLBACK. */
  int64_t timeout_ms;              /**< How long to wait for a peer. 0: ten minutes. */
  double flops_per_second;         /**< A rank's speed, for planning. 0: the device's default. */
  muon_log_fn log;                 /**< Optional: receives log lines of every level. */
  void* log_user;                  /**< Passed to `log`. */
  /** For planning: each node holds this many consecutive ranks. 0: found at creation; on a
   *  plan-only mesh, 8 GPUs, or all the CPU ranks. Since 1.1. */
  int32_t ranks_per_node;
  /** The most SMs that NCCL may take from a GPU, up to 64. 0: the default, 16. Since 1.1. */
  int32_t communication_sms;
  /** For planning: bytes per second from a rank to others of its node. 0: the default.
   *  Since 1.1. */
  double intra_node_bandwidth;
  /** For planning: bytes per second from a rank to other nodes. 0: the default. Since 1.1. */
  double inter_node_bandwidth;
  /** For planning: what a message costs beside its bytes. 0: the default. Since 1.1. */
  double latency_seconds;
} muon_mesh_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_mesh_desc_init(muon_mesh_desc* desc, size_t size);

/**
 * Creates this rank's mesh, which the caller owns; a NULL `desc` gives the defaults. Collective and
 * blocking. Input that keeps this rank from reaching the others shows there only as a timeout.
 */
MUON_API muon_status muon_mesh_create(const muon_mesh_desc* desc, muon_mesh** mesh);

/**
 * Creates all the ranks of a mesh in this process. Each is then driven by its own thread.
 * @param desc The mesh; `rank` is not used.
 * @param meshes Receives the meshes in rank order. The caller owns each.
 * @param count The length of `meshes`: the product of the axis sizes.
 */
MUON_API muon_status muon_mesh_create_threads(const muon_mesh_desc* desc, muon_mesh** meshes,
                                              int32_t count);

/** Writes ::MUON_NCCL_ID_BYTES to `id`, for one rank to share with the others. */
MUON_API muon_status muon_nccl_unique_id(void* id, size_t size);

/** Gives the caller the sub-mesh through this rank along the named axes, in that order. Local. */
MUON_API muon_status muon_mesh_select(const muon_mesh* mesh, const char* const* axis_names,
                                      int32_t num_axes, muon_mesh** result);

/**
 * The same ranks, with the named axes merged row-major into one axis called `name`, which stands
 * where the first of them stood. Local. The caller owns the result.
 */
MUON_API muon_status muon_mesh_flatten(const muon_mesh* mesh, const char* const* axis_names,
                                       int32_t num_axes, const char* name, muon_mesh** result);

/**
 * The same ranks on other axes, such as an expert mesh beside a dense one. Local. The caller owns
 * the result.
 * @param mesh The mesh whose ranks are rearranged.
 * @param axis_names The new axes' names.
 * @param axis_sizes Their sizes, whose product is the size of `mesh`.
 * @param axis_bandwidths As in ::muon_mesh_desc. NULL or 0: the lowest given for `mesh`, if any.
 * @param num_axes The number of new axes.
 * @param ranks For each new rank, its number in `mesh`. NULL keeps the order.
 * @param result Receives the new mesh.
 */
MUON_API muon_status muon_mesh_reshape(const muon_mesh* mesh, const char* const* axis_names,
                                       const int32_t* axis_sizes, const double* axis_bandwidths,
                                       int32_t num_axes, const int32_t* ranks, muon_mesh** result);

/** What a mesh is. Its arrays live as long as the mesh handle. */
typedef struct muon_mesh_info {
  uint32_t struct_size;          /**< `sizeof(muon_mesh_info)`. */
  int32_t num_axes;              /**< The length of the three arrays that follow. */
  const char* const* axis_names; /**< Each axis's name. */
  const int32_t* axis_sizes;     /**< Each axis's size. */
  const int32_t* coordinates;    /**< This rank's place on each axis. */
  const int32_t* root_ranks;     /**< For each rank, its number in the mesh first created. */
  int32_t rank;                  /**< This rank, within this mesh. */
  int32_t size;                  /**< The number of ranks. */
  muon_device device;            /**< The device. */
  muon_transport transport;      /**< The transport. */
  int32_t num_threads;           /**< The CPU threads in use. */
  int32_t device_index;          /**< The GPU in use, or 0. */
  const int32_t* nodes;          /**< For each rank, the number of its node. Since 1.1. */
} muon_mesh_info;

/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_mesh_info_init(muon_mesh_info* info, size_t size);

/** Describes a mesh. Local. */
MUON_API muon_status muon_mesh_get_info(const muon_mesh* mesh, muon_mesh_info* info);

/** Sets the CPU threads of later work on this mesh and its relatives; 0 is the default. Local. */
MUON_API muon_status muon_mesh_set_num_threads(muon_mesh* mesh, int32_t num_threads);

/**
 * Ends communication in good order, once all steps are done. Collective over the mesh first
 * created, and blocking. Optional, except that it is what ends an MPI that
 * ::MUON_TRANSPORT_MPI_WORLD started.
 */
MUON_API muon_status muon_mesh_shutdown(muon_mesh* mesh);

/**
 * Ends communication now. Blocked and later calls on this mesh, its relatives and their optimizers
 * fail. Local, never blocks on a peer, and meant to be called from another thread.
 */
MUON_API muon_status muon_mesh_abort(muon_mesh* mesh);

/** Releases the handle. Local. */
MUON_API void muon_mesh_destroy(muon_mesh* mesh);

/** @} */

/** @defgroup params Parameters
 *  Where a parameter's elements live, and which matrices they form.
 *  @{ */

/** Values of muon_placement::kind. */
enum muon_placement_values {
  MUON_PLACEMENT_REPLICATE = 0, /**< Every rank of the axis holds the same elements. */
  /** Dimension `dim` is cut into chunks of the rounded-up size; the last may be short or empty. */
  MUON_PLACEMENT_SHARD = 1,
  /** Dimension `dim` is cut into `split_factor` parts, each is sharded, and a rank joins its
   *  chunks. This is FSDP on a dimension that a later axis shards too. */
  MUON_PLACEMENT_STRIDED_SHARD = 2,
  MUON_PLACEMENT_OWNED = 3, /**< Rank `owner` of the axis holds everything, the others nothing. */
  /** What the other axes leave is flattened row-major, and rank `i` of the axis holds elements
   *  `cuts[i]` to `cuts[i + 1]`, as a 1-D tensor. At most one axis can be flat. */
  MUON_PLACEMENT_FLAT = 4
};

/** How one mesh axis divides a tensor. Axes apply in order, each to what the earlier ones left. */
typedef struct muon_placement {
  uint32_t struct_size; /**< `sizeof(muon_placement)`. */
  int32_t kind;         /**< One of ::muon_placement_values. */
  int32_t dim;          /**< The dimension to shard. A negative one counts from the end. */
  int32_t split_factor; /**< For a strided shard. */
  int32_t owner;        /**< For an owned tensor: a coordinate on this axis. */
  int32_t num_cuts;     /**< For a flat range: the axis's size plus one. */
  const int64_t* cuts;  /**< For a flat range: ascending, from 0 to the number of elements. */
} muon_placement;

/** Fills `size` bytes of `placement` with the default: replicate. */
MUON_API muon_status muon_placement_init(muon_placement* placement, size_t size);

/** A block of the tensor that one rank holds. The library gives arrays of it: it never grows. */
typedef struct muon_box {
  uint32_t struct_size;        /**< `sizeof(muon_box)`. */
  int32_t rank;                /**< The holder, within the parameter's mesh. */
  const int64_t* origin;       /**< Its first index in the global tensor, for each dimension. */
  const int64_t* extent;       /**< Its size in each dimension. */
  const int64_t* local_origin; /**< Its first index in the rank's local tensor. NULL: zeros. */
} muon_box;

/** Fills `size` bytes of `box` with zeros, and sets its size. */
MUON_API muon_status muon_box_init(muon_box* box, size_t size);

/**
 * Which matrices a tensor holds. Negative axes count from the end. Axes left unnamed become batch
 * axes if outputs and inputs are both given, and otherwise whichever of the two is not. If neither
 * is, the first one left is the output. A 3-D tensor must name some axis.
 */
typedef struct muon_view {
  uint32_t struct_size;       /**< `sizeof(muon_view)`. */
  int32_t num_batch_axes;     /**< The length of `batch_axes`. */
  int32_t num_output_axes;    /**< The length of `output_axes`. */
  int32_t num_input_axes;     /**< The length of `input_axes`. */
  const int32_t* batch_axes;  /**< Each index along these is a separate matrix. */
  const int32_t* output_axes; /**< Flattened, in this order, into the rows. */
  const int32_t* input_axes;  /**< Flattened, in this order, into the columns. */
  const int64_t* sections; /**< Cuts the rows into matrices of these heights, as for fused QKV. */
  int32_t num_sections;    /**< The length of `sections`. */
  /** With sections: the rows are this many query groups, each with an equal share of every section.
   *  A section's shares form one matrix. 0 or 1: not interleaved. */
  int32_t query_groups;
  int32_t heads;    /**< Instead of sections: cuts the rows into this many equal matrices. */
  int32_t reserved; /**< Zero. */
} muon_view;

/** Fills `size` bytes of `view` with the default: `[out, in...]`, one matrix. */
MUON_API muon_status muon_view_init(muon_view* view, size_t size);

/** Values of muon_attention::kind: what the output rows hold. */
enum muon_attention_values {
  MUON_ATTENTION_Q = 0,              /**< The query heads. */
  MUON_ATTENTION_K = 1,              /**< The key heads. */
  MUON_ATTENTION_QKV = 2,            /**< All query heads, all key heads, then any other rows. */
  MUON_ATTENTION_QKV_INTERLEAVED = 3 /**< For each key head: its query heads, itself, other rows. */
};

/** Which attention heads a weight's or bias's output rows belong to, for QK-clip. */
typedef struct muon_attention {
  uint32_t struct_size; /**< `sizeof(muon_attention)`. */
  int32_t kind;         /**< One of ::muon_attention_values. */
  int32_t query_heads;  /**< The number of query heads. */
  int32_t key_heads;    /**< The number of key heads. 0: the same. */
  int64_t head_size;    /**< The rows of one head. */
} muon_attention;

/** Fills `size` bytes of `attention` with zeros, and sets its size. */
MUON_API muon_status muon_attention_init(muon_attention* attention, size_t size);

/** How a matrix reaches Newton-Schulz: one of ::muon_strategy_values. */
typedef int32_t muon_strategy;
/** Values of ::muon_strategy. */
enum muon_strategy_values {
  /** As a request: an owner, but replicas repeat the work where the cost model finds that
   *  quicker. */
  MUON_STRATEGY_AUTO = 0,
  MUON_STRATEGY_LOCAL = 1, /**< Reported only: one rank holds it whole, and nothing moves. */
  MUON_STRATEGY_OWNER = 2, /**< It goes to one owner and back. As a request: never repeat work. */
  MUON_STRATEGY_OWNER_ACROSS_REPLICAS = 3, /**< Reported only: the result also goes to replicas. */
  /** Several ranks orthogonalise it. As a request: every holder gathers it and does so. */
  MUON_STRATEGY_DUPLICATED = 4,
  /** It stays sharded on one side, and its Gram matrix is summed over ranks. The result is the same
   *  to rounding. It needs Muon or AdaMuon, Frobenius preconditioning, and equally many replicas of
   *  each shard. It is refused with `adaptive`, `balance_rows`, and Muon's `renormalize`. */
  MUON_STRATEGY_DISTRIBUTED_GRAM = 5,
  /** Each shard is its own matrix. This changes the result. It is refused for NorMuon and Dion3. */
  MUON_STRATEGY_BLOCKWISE = 6
};

/** Bits of muon_param_desc::flags. */
enum muon_param_flags {
  MUON_PARAM_PADDED = 1,         /**< Local tensors may extend past the end of the shard. */
  MUON_PARAM_CALLER_STATE = 2,   /**< The caller passes the state tensors, zeroed at first. */
  MUON_PARAM_MASTER_WEIGHTS = 4, /**< Keep an fp32 copy of the weight as part of the state. */
  /** Round a bf16 weight up or down at random, so that on average it takes the whole update. Every
   *  mesh draws alike. It changes nothing for fp32, and is refused for fp16, with a master weight,
   *  and with an update tensor. Since 1.1. */
  MUON_PARAM_STOCHASTIC_ROUNDING = 8,
  /** On CUDA: the state lies in pinned host memory, which the kernels read and write in place. With
   *  ::MUON_PARAM_CALLER_STATE the caller pins it. It changes nothing on the CPU. Since 1.1. */
  MUON_PARAM_OFFLOAD_STATE = 16
};

/** Describes a parameter. Every rank gives the same description. */
typedef struct muon_param_desc {
  uint32_t struct_size; /**< `sizeof(muon_param_desc)`. */
  int32_t ndim;         /**< The length of `shape`. */
  const char* name;     /**< Unique, in UTF-8. Keys checkpoints and bucket patterns. */
  const int64_t* shape; /**< The global logical shape, without padding. */
  /** Its mesh: a relative of the optimizer's, within its ranks. NULL: the optimizer's. The
   *  parameter is replicated along the axes that a sub-mesh leaves out. */
  const muon_mesh* mesh;
  const muon_placement* placements; /**< One for each axis of the mesh. NULL: replicated. */
  /** Instead of placements: every rank's boxes. Two ranks hold the same boxes or disjoint ones. */
  const muon_box* boxes;
  int32_t num_placements;          /**< The length of `placements`. */
  int32_t num_boxes;               /**< The length of `boxes`. */
  const muon_view* view;           /**< NULL: the default view. */
  const muon_attention* attention; /**< Optional: takes part in QK-clip. */
  int32_t group;                   /**< The index of its group. */
  muon_dtype state_dtype;          /**< The type of the moments that the library allocates. */
  muon_strategy strategy;          /**< Unless automatic, it overrides its bucket's. */
  int32_t flags;                   /**< Any of ::muon_param_flags. */
} muon_param_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_param_desc_init(muon_param_desc* desc, size_t size);

/** @} */

/** @defgroup groups Groups
 *  Update rules. G is the gradient, M the momentum, mu its decay, U Newton-Schulz's input and O its
 *  result; a matrix has r outputs and c inputs.
 *  @{ */

/** Values of muon_group_desc::algorithm. */
enum muon_algorithm_values {
  MUON_ALGORITHM_MUON = 0,  /**< Orthogonalised momentum, for matrices. */
  MUON_ALGORITHM_ADAMW = 1, /**< AdamW, for everything else. */
  /** Muon, with each neuron of O divided by its running root mean square, and O's norm kept.
   *  Since 1.1. */
  MUON_ALGORITHM_NORMUON = 2,
  /** Muon, with each element of O divided by its running root mean square. Since 1.1. */
  MUON_ALGORITHM_ADAMUON = 3,
  /** M takes in G whole. Only the `fraction` of M's slices with the largest L1 norms is
   *  orthogonalised, applied and decayed by mu. Slices are rows if r <= c, and else columns.
   *  Since 1.1. */
  MUON_ALGORITHM_DION2 = 4,
  /** Dion2 on rows, with NorMuon applied to the chosen ones. Since 1.1. */
  MUON_ALGORITHM_DION3 = 5,
  /** For any shape: the sign of mu M + (1 - mu) G. M then averages G by `beta2`. Since 1.1. */
  MUON_ALGORITHM_LION = 6
};

/** Values of muon_group_desc::neurons: what NorMuon keeps a variance for. Since 1.1. */
enum muon_neurons_values {
  MUON_NEURONS_ROWS = 0,     /**< Each row. */
  MUON_NEURONS_LONG_SIDE = 1 /**< Each row if r >= c, and otherwise each column. */
};

/** Values of muon_group_desc::variance_guard: what O is divided by, for a second moment v.
 *  Since 1.1. */
enum muon_variance_guard_values {
  MUON_VARIANCE_ADD = 0, /**< sqrt(v) + variance_eps. */
  MUON_VARIANCE_MAX = 1  /**< sqrt(max(v, variance_eps)). */
};

/** Values of muon_group_desc::momentum_form. */
enum muon_momentum_values {
  MUON_MOMENTUM_EMA = 0,           /**< M = mu M + (1 - mu) G. */
  MUON_MOMENTUM_SUM = 1,           /**< M = mu M + G. */
  MUON_MOMENTUM_BIAS_CORRECTED = 2 /**< The EMA, divided by 1 - mu^t where it is used. */
};

/** Values of muon_group_desc::norm: how `eps` guards the division of U by its norm. */
enum muon_norm_values {
  MUON_NORM_MAX = 0, /**< Divide by max(norm, eps). */
  MUON_NORM_ADD = 1  /**< Divide by norm + eps. */
};

/** Values of muon_group_desc::scale: what multiplies an orthogonalised matrix. */
enum muon_scale_values {
  MUON_SCALE_SHAPE = 0,     /**< sqrt(max(1, r / c)). */
  MUON_SCALE_LONG_SIDE = 1, /**< sqrt(max(r, c)). Times 0.2, it matches AdamW's RMS. */
  MUON_SCALE_RATIO = 2,     /**< sqrt(r / c). */
  MUON_SCALE_NONE = 3       /**< 1. */
};

/** Values of muon_group_desc::decay. */
enum muon_decay_values {
  MUON_DECAY_DECOUPLED = 0,        /**< W shrinks by lr * weight_decay. */
  MUON_DECAY_DECOUPLED_SCALED = 1, /**< W shrinks by lr * scale * weight_decay. */
  MUON_DECAY_L2 = 2                /**< weight_decay * W is added to the gradient. */
};

/** Values of muon_group_desc::preconditioning: how U is scaled before the first step. */
enum muon_preconditioning_values {
  MUON_PRECONDITION_FROBENIUS = 0, /**< By its Frobenius norm. */
  MUON_PRECONDITION_SPECTRAL = 1,  /**< By its largest singular value. */
  MUON_PRECONDITION_AOL = 2,       /**< Each row by the root of its Gram row's absolute sum. */
  MUON_PRECONDITION_SCHATTEN = 3   /**< By the root of its Gram matrix's Frobenius norm. */
};

/** Values of muon_group_desc::table: the coefficients (a, b, c) of each Newton-Schulz step. */
enum muon_table_values {
  MUON_TABLE_JORDAN = 0,        /**< (3.4445, -4.7750, 2.0315) at every step. */
  MUON_TABLE_QUINTIC = 1,       /**< Five rows, which cycle. */
  MUON_TABLE_POLAR_EXPRESS = 2, /**< Eight rows at safety factor 1.01; the last repeats. */
  MUON_TABLE_DEEPSEEK_V4 = 3,   /**< Jordan eight times, then (2, -1.5, 0.5). */
  MUON_TABLE_CUSTOM = 4,        /**< The rows in muon_group_desc::coefficients, which cycle. */
  /** dion's and nanochat's five rows; the last repeats. Since 1.1. */
  MUON_TABLE_POLAR_EXPRESS_5 = 5,
  MUON_TABLE_AOL = 6,  /**< Four rows, which cycle, made for ::MUON_PRECONDITION_AOL. Since 1.1. */
  MUON_TABLE_CANS = 7, /**< Five Chebyshev-accelerated rows; the last repeats. Since 1.1. */
  /** Not a table, but the Polar Switch iteration, which stands in for five Polar Express steps with
   *  less arithmetic. `ns_steps` is not used. It needs Frobenius preconditioning, fp32 or fp16, and
   *  no `safety_factor` or `norm_factor` between 0 and 1. Since 1.1. */
  MUON_TABLE_POLAR_SWITCH = 8
};

/** Values of muon_group_desc::ns_form: how Newton-Schulz is evaluated. They agree to rounding. */
enum muon_ns_form_values {
  /** The Gram form where it is less work, restarted as the table and the precision require. */
  MUON_NS_FORM_AUTO = 0,
  MUON_NS_FORM_STANDARD = 1 /**< The standard iteration. */
};

/** Arguments of muon_group_desc_init_preset(). */
enum muon_preset_values {
  MUON_PRESET_TORCH = 0,                /**< torch.optim.Muon and torchtitan. */
  MUON_PRESET_OPTAX = 1,                /**< optax and MaxText. */
  MUON_PRESET_MEGATRON = 2,             /**< Megatron Core and Primus. */
  MUON_PRESET_MOTIF = 3,                /**< Motif's Parallel Muon. */
  MUON_PRESET_ADAMW = 4,                /**< torch.optim.AdamW. */
  MUON_PRESET_DION = 5,                 /**< dion's Muon. Since 1.1. */
  MUON_PRESET_NORMUON = 6,              /**< dion's NorMuon. Since 1.1. */
  MUON_PRESET_DION2 = 7,                /**< dion's Dion2. Since 1.1. */
  MUON_PRESET_DION3 = 8,                /**< dion's Dion3. Since 1.1. */
  MUON_PRESET_NANOCHAT = 9,             /**< nanochat's NorMuon. Since 1.1. */
  MUON_PRESET_TIMM = 10,                /**< timm's Muon. Since 1.1. */
  MUON_PRESET_TIMM_ADAMUON = 11,        /**< timm's AdaMuon. Since 1.1. */
  MUON_PRESET_EMERGING = 12,            /**< Emerging-Optimizers' Muon. Since 1.1. */
  MUON_PRESET_EMERGING_NORMUON = 13,    /**< Emerging-Optimizers' NorMuon. Since 1.1. */
  MUON_PRESET_EMERGING_ADAMUON = 14,    /**< Emerging-Optimizers' AdaMuon. Since 1.1. */
  MUON_PRESET_KELLER_JORDAN = 15,       /**< KellerJordan's Muon. Since 1.1. */
  MUON_PRESET_KELLER_JORDAN_ADAMW = 16, /**< KellerJordan's AdamW. Since 1.1. */
  MUON_PRESET_LION = 17                 /**< Lion: lr 1e-4, betas 0.9 and 0.99. Since 1.1. */
};

/** The hyperparameters of some parameters. Every rank gives the same values. Zero is not their
 *  default: start from muon_group_desc_init(), or for AdamW from ::MUON_PRESET_ADAMW. */
typedef struct muon_group_desc {
  uint32_t struct_size;         /**< `sizeof(muon_group_desc)`. */
  int32_t algorithm;            /**< One of ::muon_algorithm_values. It cannot change later. */
  double lr;                    /**< The learning rate. */
  double weight_decay;          /**< See `decay`. */
  double momentum;              /**< mu, or AdamW's and Lion's beta1. */
  double beta2;                 /**< The decay of the second moment, or of Lion's momentum. */
  double eps;                   /**< For Muon's norm, or AdamW's denominator. */
  double scale_factor;          /**< Multiplies `scale`. */
  double qk_threshold;          /**< QK-clip's largest allowed logit. 0: no clipping. */
  double safety_factor;         /**< Maps each row to (a / s, b / s^3, c / s^5). 0: none. */
  const double* coefficients;   /**< For ::MUON_TABLE_CUSTOM: a, b, c for each row. */
  int32_t num_coefficient_rows; /**< The number of those rows. */
  int32_t table;                /**< One of ::muon_table_values. */
  int32_t ns_steps;             /**< Newton-Schulz steps. */
  /** Non-zero: Nesterov momentum, for AdamW too. Dion2, Dion3 and Lion refuse it. */
  int32_t nesterov;
  int32_t momentum_form;   /**< One of ::muon_momentum_values. */
  int32_t norm;            /**< One of ::muon_norm_values. */
  int32_t scale;           /**< One of ::muon_scale_values. */
  int32_t decay;           /**< One of ::muon_decay_values. */
  int32_t preconditioning; /**< One of ::muon_preconditioning_values. */
  int32_t adaptive;        /**< Non-zero: multiply the result by its inner product with U. */
  int32_t ns_form;         /**< One of ::muon_ns_form_values. */
  /** Non-zero: decoupled decay spares the elements that the update moves away from zero.
   *  Since 1.1. */
  int32_t cautious;
  double norm_factor;  /**< Multiplies U's norm before `eps` guards it. 0: 1. Since 1.1. */
  double variance_eps; /**< For NorMuon, AdaMuon and Dion3: see `variance_guard`. Since 1.1. */
  /** For Dion2 and Dion3: above 0, and at most 1. It cannot change later. Since 1.1. */
  double fraction;
  int32_t variance_guard; /**< One of ::muon_variance_guard_values. Since 1.1. */
  /** For NorMuon: one of ::muon_neurons_values. It cannot change later. Since 1.1. */
  int32_t neurons;
  /** Non-zero: U's rows are first scaled to equal norms, and U keeps its own norm. It cannot change
   *  later. Since 1.1. */
  int32_t balance_rows;
  /** Non-zero: O, or under AdaMuon its quotient, is scaled to the norm of an orthogonal matrix, the
   *  root of its shorter side. It cannot change later. Since 1.1. */
  int32_t renormalize;
} muon_group_desc;

/**
 * Fills `size` bytes of `desc` with the defaults: Muon with lr 0.02, no decay, Nesterov EMA at
 * 0.95, eps 0, five Jordan steps, and ::MUON_SCALE_SHAPE times 1. `beta2` is 0.999, `variance_eps`
 * 1e-8 and `fraction` 0.25.
 */
MUON_API muon_status muon_group_desc_init(muon_group_desc* desc, size_t size);

/** Like muon_group_desc_init(), with the options of one of ::muon_preset_values. `lr` is 0.001 up
 *  to ::MUON_PRESET_ADAMW, and for most later presets that library's default. */
MUON_API muon_status muon_group_desc_init_preset(muon_group_desc* desc, size_t size,
                                                 int32_t preset);

/**
 * Gives the rows of one of ::muon_table_values, for a host that runs Newton-Schulz itself.
 * ::MUON_TABLE_POLAR_SWITCH has none, and is refused. Since 1.1.
 * @param desc Its `table`, `coefficients`, `ns_steps`, `safety_factor` and `norm_factor` count.
 * @param coefficients Receives a, b and c for each of its `ns_steps` steps.
 * @param count The length of `coefficients`: three times `ns_steps`.
 */
MUON_API muon_status muon_group_get_coefficients(const muon_group_desc* desc, double* coefficients,
                                                 int32_t count);

/** Values of muon_state_info::layout: a state tensor's shape, and where it lives. Since 1.1. */
enum muon_state_layout_values {
  /** The parameter's shape and placements. Such tensors of one parameter share their strides. */
  MUON_STATE_LIKE_WEIGHT = 0,
  /** `[batch..., neurons]`: the view's batch axes, and then the neurons of each matrix in turn. It
   *  keeps the placements that are owned or that shard a batch axis, and is replicated along all
   *  other axes, and with explicit boxes. */
  MUON_STATE_PER_NEURON = 1
};

/** An update rule. Its name is static. Since 1.1. */
typedef struct muon_algorithm_info {
  uint32_t struct_size;   /**< `sizeof(muon_algorithm_info)`. */
  int32_t has_matrices;   /**< Non-zero if it orthogonalises; otherwise it takes any shape. */
  const char* name;       /**< As in checkpoints and the plan's JSON, such as "normuon". */
  int32_t num_states;     /**< Its state tensors, not counting a master weight. */
  int32_t num_algorithms; /**< How many ::muon_algorithm_values this library has. */
} muon_algorithm_info;

/** One state tensor. Its name is static, and its arrays live as those of ::muon_param_info do.
 *  Since 1.1. */
typedef struct muon_state_info {
  uint32_t struct_size; /**< `sizeof(muon_state_info)`. */
  muon_role role;       /**< The role under which it is passed and read. */
  const char* name;     /**< As in checkpoints, such as "momentum". */
  int32_t layout;       /**< One of ::muon_state_layout_values. */
  /** The type that it must have. ::MUON_DTYPE_DEFAULT: any, which for the library's own is
   *  muon_param_desc::state_dtype. */
  muon_dtype dtype;
  /** 1 if it accumulates values, 2 if their squares, and 0 if it is no moment. */
  int32_t power;
  /** Non-zero if `beta2` is its decay, and zero if `momentum` is. */
  int32_t decays_by_beta2;
  /** Its global shape. Only muon_optimizer_get_state_info() fills in this and what follows. */
  const int64_t* shape;
  const int64_t* local_shape; /**< The shape of this rank's part. */
  const muon_box* boxes;      /**< What this rank holds of it. */
  int32_t ndim;               /**< The length of `shape`. */
  int32_t local_ndim;         /**< The length of `local_shape`. */
  int32_t num_boxes;          /**< The length of `boxes`. */
  int32_t reserved;           /**< Zero. */
} muon_state_info;

/** Fills `size` bytes of `info` with zeros, and sets its size. Since 1.1. */
MUON_API muon_status muon_algorithm_info_init(muon_algorithm_info* info, size_t size);
/** Fills `size` bytes of `info` with zeros, and sets its size. Since 1.1. */
MUON_API muon_status muon_state_info_init(muon_state_info* info, size_t size);

/** Reads one of ::muon_algorithm_values. Since 1.1. */
MUON_API muon_status muon_algorithm_get_info(int32_t algorithm, muon_algorithm_info* info);
/** Reads an algorithm's state tensor number `index`. Since 1.1. */
MUON_API muon_status muon_algorithm_get_state_info(int32_t algorithm, int32_t index,
                                                   muon_state_info* info);

/** Describes a call of muon_orthogonalize(). The tensors' `param` and `role` are not used. */
typedef struct muon_orthogonalize_desc {
  uint32_t struct_size;      /**< `sizeof(muon_orthogonalize_desc)`. */
  muon_dtype precision;      /**< As in ::muon_optimizer_desc. */
  const muon_tensor* input;  /**< `[batch..., rows, columns]`; its shape is required. */
  const muon_tensor* output; /**< The same shape: the input itself, or apart from it. */
  /** Only the Newton-Schulz options count, and not `balance_rows` or `renormalize`. NULL: the
   *  defaults. */
  const muon_group_desc* group;
  void* stream; /**< On CUDA: the `cudaStream_t` to order the work on. */
  /** Optional: the caller's scratch on the mesh's device, aligned to 256 bytes, and borrowed until
   *  the work is done. See muon_orthogonalize_workspace_bytes(). Since 1.1. */
  void* workspace;
  int64_t workspace_bytes; /**< The length of `workspace`. Since 1.1. */
} muon_orthogonalize_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_orthogonalize_desc_init(muon_orthogonalize_desc* desc, size_t size);

/**
 * Orthogonalises a batch of matrices. Local. Blocks on the CPU; on CUDA it only queues the work.
 * @param mesh Gives the device, and keeps plans for later calls. NULL: the CPU, keeping nothing.
 * @param desc The matrices and options.
 */
MUON_API muon_status muon_orthogonalize(muon_mesh* mesh, const muon_orthogonalize_desc* desc);

/**
 * How much scratch muon_orthogonalize() needs. Local. The tensors' data may be NULL. Since 1.1.
 * @param mesh Gives the device, and may be plan-only. NULL: the CPU.
 * @param desc The matrices and options.
 * @param bytes Receives the size.
 */
MUON_API muon_status muon_orthogonalize_workspace_bytes(const muon_mesh* mesh,
                                                        const muon_orthogonalize_desc* desc,
                                                        int64_t* bytes);

/** @} */

/** @defgroup optimizer Optimizer
 *  Parameters, groups, the plan, the state and the workspace.
 *  @{ */

/** An optimizer, on one rank. */
typedef struct muon_optimizer muon_optimizer;

/** How owners are chosen. A matrix that only one rank holds always stays there. */
enum muon_owner_policy_values {
  MUON_OWNERS_BALANCED = 0,   /**< Costliest first, each to the least-loaded rank. */
  MUON_OWNERS_ROUND_ROBIN = 1 /**< Costliest first, to each rank in turn. */
};

/**
 * Describes a bucket by names alone, so it can be written before the model is parallelised. If any
 * is given, each parameter with matrices must match exactly one, and any other at most one.
 * Parameters that resolve to different meshes form separate buckets.
 */
typedef struct muon_bucket_desc {
  uint32_t struct_size;        /**< `sizeof(muon_bucket_desc)`. */
  int32_t num_patterns;        /**< The length of `patterns`, and of `owners`. */
  const char* name;            /**< For messages and the plan. Optional. */
  const char* const* patterns; /**< Case-sensitive globs (`*`, `?`, `[a-z]`, `[!a-z]`) of names. */
  /** Optional: for each pattern, its parameters' owner within the bucket's mesh, or -1. */
  const int32_t* owners;
  const char* const* axis_names; /**< The bucket's mesh, among each parameter's axes. */
  int32_t num_axes;              /**< The length of `axis_names`. 0: the parameter's own mesh. */
  int32_t owner_policy;          /**< One of ::muon_owner_policy_values. */
  int64_t max_bytes;      /**< Split it so that a rank owns about this much of each. 0: don't. */
  muon_strategy strategy; /**< The strategy to request. */
  int32_t reserved;       /**< Zero. */
} muon_bucket_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_bucket_desc_init(muon_bucket_desc* desc, size_t size);

/** Bits of muon_optimizer_desc::flags. */
enum muon_optimizer_flags {
  MUON_OPTIMIZER_CALLER_WORKSPACE = 1, /**< The caller calls muon_optimizer_set_workspace(). */
  MUON_OPTIMIZER_DETERMINISTIC = 2     /**< Never choose kernels by timing them. */
};

/** Describes an optimizer. Every rank gives the same description. */
typedef struct muon_optimizer_desc {
  uint32_t struct_size;            /**< `sizeof(muon_optimizer_desc)`. */
  int32_t num_params;              /**< The length of `params`. */
  int32_t num_groups;              /**< The length of `groups`. */
  int32_t num_buckets;             /**< The length of `buckets`. */
  const muon_param_desc* params;   /**< The parameters, best in the order of the forward pass. */
  const muon_group_desc* groups;   /**< The groups. None: one default group. */
  const muon_bucket_desc* buckets; /**< The buckets, in the order they run. None: automatic. */
  int64_t bucket_bytes;            /**< What a rank owns of an automatic bucket. 0: the default. */
  int64_t max_workspace_bytes;     /**< A cap on each rank's workspace. 0: none. */
  muon_dtype precision;  /**< Of Newton-Schulz. The default is fp32 on the CPU, fp16 on CUDA. */
  int32_t owner_policy;  /**< For automatic buckets: one of ::muon_owner_policy_values. */
  int32_t flags;         /**< Any of ::muon_optimizer_flags. */
  int32_t reserved;      /**< Zero. */
  int64_t rounding_seed; /**< For ::MUON_PARAM_STOCHASTIC_ROUNDING. Since 1.1. */
} muon_optimizer_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_optimizer_desc_init(muon_optimizer_desc* desc, size_t size);

/**
 * Plans an optimizer and allocates its state and workspace. Collective over `mesh`, which may be a
 * sub-mesh such as one pipeline stage, or NULL for one CPU rank. Blocking. The caller owns it.
 */
MUON_API muon_status muon_optimizer_create(muon_mesh* mesh, const muon_optimizer_desc* desc,
                                           muon_optimizer** optimizer);

/**
 * Appends the parameters, groups and buckets of `desc`, whose other fields are not used, and plans
 * again. Group indices count the old groups first. The state is kept; bucket handles, strings read
 * from the plan and a caller's workspace must be obtained or set again. Collective and blocking.
 */
MUON_API muon_status muon_optimizer_extend(muon_optimizer* optimizer,
                                           const muon_optimizer_desc* desc);

/** Lends the workspace, aligned to 256 bytes, until another is set. Local; between steps. */
MUON_API muon_status muon_optimizer_set_workspace(muon_optimizer* optimizer, void* workspace,
                                                  int64_t bytes);

/**
 * Points `tensor` at state that the library allocated, which is dense and lives as long as the
 * optimizer. Offloaded state is in host memory. The caller may read or write it between steps. An
 * empty shard gives NULL, and a parameter with ::MUON_PARAM_CALLER_STATE is refused. Local.
 */
MUON_API muon_status muon_optimizer_get_state(muon_optimizer* optimizer, int32_t param,
                                              muon_role role, muon_tensor* tensor);

/** Reads how often each parameter has been updated. Local; between steps; blocks on the device. */
MUON_API muon_status muon_optimizer_get_step_counts(muon_optimizer* optimizer, int64_t* counts,
                                                    int32_t num_params);

/** Sets those counts, alike on every rank. Local; between steps; blocks on the device. */
MUON_API muon_status muon_optimizer_set_step_counts(muon_optimizer* optimizer,
                                                    const int64_t* counts, int32_t num_params);

/**
 * Takes the oldest warning that has not been taken: of options or state that cannot work, of steps
 * that are skipped again and again, or of updates that a 16-bit weight rounds away. Each also goes
 * to the log, and the latest 64 are kept. Local. It never waits for a step, so on CUDA a step's
 * warnings come once it has run; those of the caller's graph, after muon_optimizer_prepare_graph().
 * Since 1.1.
 * @param optimizer The optimizer.
 * @param message Receives NULL if there is none, or text that is valid until the next such call.
 */
MUON_API muon_status muon_optimizer_next_warning(muon_optimizer* optimizer, const char** message);

/** Releases the handle. Local. */
MUON_API void muon_optimizer_destroy(muon_optimizer* optimizer);

/** @} */

/** @defgroup plan Plan
 *  What an optimizer decided. These calls are local. Pointers that they give live until the
 *  optimizer is extended or destroyed.
 *  @{ */

/** An optimizer's totals. */
typedef struct muon_optimizer_info {
  uint32_t struct_size;    /**< `sizeof(muon_optimizer_info)`. */
  int32_t num_params;      /**< Parameters. */
  int32_t num_groups;      /**< Groups. */
  int32_t num_buckets;     /**< Buckets. */
  int32_t num_matrices;    /**< Matrices. */
  int32_t num_ranks;       /**< Ranks of the optimizer's mesh. */
  int32_t rank;            /**< This rank, within that mesh. */
  muon_dtype precision;    /**< The precision of Newton-Schulz. */
  int64_t workspace_bytes; /**< The workspace that this rank's steps need. */
  int64_t state_bytes;     /**< This rank's state, whoever allocates it. */
  /** A step's Newton-Schulz and transfers, by the plan's cost model. Since 1.1. */
  double modelled_seconds;
} muon_optimizer_info;

/** A parameter, as this rank sees it. */
typedef struct muon_param_info {
  uint32_t struct_size;       /**< `sizeof(muon_param_info)`. */
  int32_t bucket;             /**< The index of its bucket. */
  const char* name;           /**< Its name. */
  const int64_t* shape;       /**< Its global shape. */
  const int64_t* local_shape; /**< The shape of this rank's shard. */
  const muon_box* boxes;      /**< What this rank holds. For a flat range, in storage order. */
  int64_t local_elements;     /**< The elements in those boxes. */
  int32_t ndim;               /**< The length of `shape`. */
  int32_t local_ndim;         /**< The length of `local_shape`: 1 for a flat range. */
  int32_t num_boxes;          /**< The length of `boxes`. */
  int32_t group;              /**< The index of its group. */
  int32_t first_matrix;       /**< The index of its first matrix. */
  int32_t num_matrices;       /**< Its matrices: 0 under a rule that has none. */
  /** Its state tensors: its algorithm's, and then any master weight. Since 1.1. */
  int32_t num_states;
  int32_t reserved; /**< Zero. */
} muon_param_info;

/** A matrix. Where several ranks orthogonalise it, the owner is the one that serves this rank. */
typedef struct muon_matrix_info {
  uint32_t struct_size;   /**< `sizeof(muon_matrix_info)`. */
  int32_t param;          /**< The index of its parameter. */
  int64_t rows;           /**< Its outputs. */
  int64_t columns;        /**< Its inputs. */
  double flops;           /**< The cost of orthogonalising it once. */
  int32_t bucket;         /**< The index of its bucket. */
  muon_strategy strategy; /**< Its strategy. */
  int32_t owner;          /**< Its owner within the bucket's mesh; -1 if every holder works. */
  int32_t owner_rank;     /**< The same rank within the optimizer's mesh. */
} muon_matrix_info;

/** One rank's share of a step. Bytes are the matrix data that it transfers, without the guards' few
 *  numbers. A collective is counted as the ring algorithm would move it. */
typedef struct muon_rank_info {
  uint32_t struct_size;    /**< `sizeof(muon_rank_info)`. */
  int32_t num_matrices;    /**< The matrices that it orthogonalises. */
  double flops;            /**< Their cost. */
  int64_t bytes_sent;      /**< What it sends. */
  int64_t bytes_received;  /**< What it receives. */
  int64_t workspace_bytes; /**< Its workspace. */
  int64_t state_bytes;     /**< Its state. */
} muon_rank_info;

/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_optimizer_info_init(muon_optimizer_info* info, size_t size);
/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_param_info_init(muon_param_info* info, size_t size);
/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_matrix_info_init(muon_matrix_info* info, size_t size);
/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_rank_info_init(muon_rank_info* info, size_t size);

/** Reads the totals. */
MUON_API muon_status muon_optimizer_get_info(const muon_optimizer* optimizer,
                                             muon_optimizer_info* info);
/** Reads one parameter. */
MUON_API muon_status muon_optimizer_get_param_info(const muon_optimizer* optimizer, int32_t param,
                                                   muon_param_info* info);
/** Reads a parameter's state tensor number `index`. Since 1.1. */
MUON_API muon_status muon_optimizer_get_state_info(const muon_optimizer* optimizer, int32_t param,
                                                   int32_t index, muon_state_info* info);
/** Reads one matrix. */
MUON_API muon_status muon_optimizer_get_matrix_info(const muon_optimizer* optimizer, int32_t matrix,
                                                    muon_matrix_info* info);
/** Reads the share of any rank of the optimizer's mesh. */
MUON_API muon_status muon_optimizer_get_rank_info(const muon_optimizer* optimizer, int32_t rank,
                                                  muon_rank_info* info);
/** Reads the whole plan: parameters, matrices, buckets and ranks. Later versions may add keys. */
MUON_API muon_status muon_optimizer_get_plan_json(const muon_optimizer* optimizer,
                                                  const char** json);

/** @} */

/** @defgroup bucket Bucket
 *  Parameters that travel together on their own mesh, and their collectives.
 *  @{ */

/** One bucket of an optimizer. */
typedef struct muon_bucket muon_bucket;

/** A collective in flight. */
typedef struct muon_request muon_request;

/** What a bucket is. Its pointers live as long as the bucket handle. */
typedef struct muon_bucket_info {
  uint32_t struct_size;  /**< `sizeof(muon_bucket_info)`. */
  int32_t index;         /**< Its place in the order that buckets run. */
  const char* name;      /**< Its name. */
  const int32_t* params; /**< The indices of its parameters. */
  const int32_t* ranks;  /**< Its mesh through this rank, as ranks of the optimizer's mesh. */
  int32_t num_params;    /**< The length of `params`. */
  int32_t num_ranks;     /**< The length of `ranks`. */
} muon_bucket_info;

/** Fills `size` bytes of `info` with zeros, and sets its size. */
MUON_API muon_status muon_bucket_info_init(muon_bucket_info* info, size_t size);

/** Gives a new handle to bucket `index`. Local. The caller owns it. */
MUON_API muon_status muon_optimizer_get_bucket(muon_optimizer* optimizer, int32_t index,
                                               muon_bucket** bucket);

/** Describes a bucket. Local. */
MUON_API muon_status muon_bucket_get_info(const muon_bucket* bucket, muon_bucket_info* info);

/** Values of muon_collective_desc::reduction. */
enum muon_reduction_values {
  MUON_REDUCE_MEAN = 0, /**< The mean over the ranks that take part. */
  MUON_REDUCE_SUM = 1   /**< Their sum. */
};

/** Describes an unshard or a reduction. All but the tensors and stream are alike on every rank. */
typedef struct muon_collective_desc {
  uint32_t struct_size;       /**< `sizeof(muon_collective_desc)`. */
  int32_t num_tensors;        /**< The length of `tensors`. */
  const muon_tensor* tensors; /**< Other buckets' tensors, and other roles, are ignored. */
  /** The data-parallel ranks. NULL: each parameter's whole mesh. A full tensor is the smallest
   *  block that holds all their shards, so with tensor parallelism it is this rank's slice. */
  const muon_mesh* mesh;
  void* stream;      /**< On CUDA: the `cudaStream_t` to order the work on. */
  muon_dtype dtype;  /**< The type on the wire. */
  int32_t reduction; /**< One of ::muon_reduction_values. */
} muon_collective_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_collective_desc_init(muon_collective_desc* desc, size_t size);

/**
 * Starts filling each ::MUON_ROLE_FULL_WEIGHT from the ranks' ::MUON_ROLE_WEIGHT: an all-gather if
 * it is sharded, a broadcast if owned, a copy if replicated. Collective over the optimizer's mesh.
 * Only a bucket's first such call blocks. The caller owns the request. Explicit boxes must give
 * each shard equally many replicas.
 */
MUON_API muon_status muon_bucket_unshard(muon_bucket* bucket, const muon_collective_desc* desc,
                                         muon_request** request);

/**
 * Starts filling each ::MUON_ROLE_GRAD from the ranks' ::MUON_ROLE_FULL_GRAD: a reduce-scatter if
 * it is sharded, a reduction if owned, an all-reduce if replicated. Otherwise as
 * muon_bucket_unshard().
 */
MUON_API muon_status muon_bucket_reduce(muon_bucket* bucket, const muon_collective_desc* desc,
                                        muon_request** request);

/** Waits up to `timeout_ms` (0: not at all), then sets `done`. If done, returns its result. */
MUON_API muon_status muon_request_query(muon_request* request, int64_t timeout_ms, int32_t* done);

/** Blocks until the request is done, and returns its result. */
MUON_API muon_status muon_request_wait(muon_request* request);

/** Releases the handle. An unfinished request is treated as in muon_step_destroy(). */
MUON_API void muon_request_destroy(muon_request* request);

/** Releases the handle. Local. */
MUON_API void muon_bucket_destroy(muon_bucket* bucket);

/** @} */

/** @defgroup step Step
 *  One optimizer step.
 *  @{ */

/** A step in flight. */
typedef struct muon_step muon_step;

/** Values of muon_step_desc::nonfinite: what an infinite or NaN gradient does. */
enum muon_nonfinite_values {
  MUON_NONFINITE_SKIP_STEP = 0,  /**< Every rank skips the whole step. */
  MUON_NONFINITE_SKIP_PARAM = 1, /**< Every rank skips that parameter. */
  MUON_NONFINITE_IGNORE = 2      /**< It is used as it is, and so reaches the weight. */
};

/** Bits of muon_step_desc::flags. */
enum muon_step_flags {
  /** Buckets are handed over one by one with muon_step_submit(), and guarded one by one. Clipping
   *  and ::MUON_NONFINITE_SKIP_STEP need every gradient first, and are refused. */
  MUON_STEP_EARLY = 1,
  /** On CUDA, on one rank or with NCCL: capture the whole step, transfers included, and replay
   *  it. */
  MUON_STEP_GRAPH = 2,
  MUON_STEP_TIMED = 4, /**< On CUDA, outside a graph: time the phases. The CPU always does. */
  /** On CUDA: never replay a graph. With neither this nor ::MUON_STEP_GRAPH, a step replays graphs
   *  wherever that is safe. Since 1.1. */
  MUON_STEP_NO_GRAPH = 8
};

/** Describes a step. All but the tensors and the stream are alike on every rank. */
typedef struct muon_step_desc {
  uint32_t struct_size;          /**< `sizeof(muon_step_desc)`. */
  int32_t num_tensors;           /**< The length of `tensors`. */
  const muon_tensor* tensors;    /**< Weights, gradients and the rest. Empty shards need none. */
  const muon_group_desc* groups; /**< Every group, for this step only. NULL: as created. */
  int32_t num_groups;            /**< The length of `groups`. */
  int32_t nonfinite;             /**< One of ::muon_nonfinite_values. */
  double loss_scale;             /**< Gradients are divided by this. 0: by 1. */
  double max_grad_norm;          /**< Gradients are scaled down to this global norm. 0: never. */
  /** On CUDA: the `cudaStream_t` that the step follows, and that then waits for the step. It may be
   *  capturing a graph; see muon_optimizer_prepare_graph(). */
  void* stream;
  int32_t flags;    /**< Any of ::muon_step_flags. */
  int32_t reserved; /**< Zero. */
} muon_step_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_step_desc_init(muon_step_desc* desc, size_t size);

/** What a step did with a parameter. It is the same on every rank. */
enum muon_outcome_values {
  MUON_OUTCOME_UPDATED = 0,      /**< It was updated. */
  MUON_OUTCOME_NO_GRAD = 1,      /**< No rank had its gradient. */
  MUON_OUTCOME_PARTIAL_GRAD = 2, /**< Some of its holders had a gradient and some had none. */
  MUON_OUTCOME_NONFINITE = 3,    /**< Its gradient was not finite. */
  MUON_OUTCOME_SKIPPED = 4,      /**< The step was skipped because of another parameter. */
  /** Its gradient was finite, but its state or its weight might not have stayed so. It alone is
   *  skipped, and muon_optimizer_next_warning() gives the cause. Since 1.1. */
  MUON_OUTCOME_OVERFLOW = 5
};

/** What a step did. Times are this rank's; phases overlap, so they need not add up. The name lives
 *  until the optimizer is extended or destroyed. */
typedef struct muon_step_stats {
  uint32_t struct_size; /**< `sizeof(muon_step_stats)`. */
  int32_t skipped;      /**< Non-zero if non-finite values left no parameter updated. */
  /** Set by the caller, or NULL: receives one of ::muon_outcome_values for each parameter. */
  int32_t* outcomes;
  int32_t num_outcomes;           /**< Set by the caller: the length of `outcomes`. */
  int32_t num_updated;            /**< Parameters updated. */
  int32_t num_no_grad;            /**< Parameters without a gradient. */
  int32_t num_partial_grad;       /**< Parameters whose gradient only some holders had. */
  int32_t num_nonfinite;          /**< Parameters whose gradient was not finite. */
  int32_t num_exchanges;          /**< Exchanges of matrix data that this rank took part in. */
  const char* first_partial_grad; /**< The name of the first with a partial gradient, or NULL. */
  double grad_norm;               /**< The global norm, after the loss scale and before clipping. */
  int64_t bytes_sent;             /**< Matrix data sent. */
  int64_t bytes_received;         /**< Matrix data received. */
  double total_seconds;           /**< From the first operation's start to the last one's end. */
  double guard_seconds;           /**< Scanning gradients, and agreeing with other ranks. */
  double pack_seconds;            /**< Momentum, and copies to and from the wire. */
  double exchange_seconds;        /**< Communication, waiting for peers included. */
  double orthogonalize_seconds;   /**< Newton-Schulz. */
  double update_seconds;          /**< Weight updates, under every rule. */
  int32_t num_overflow; /**< Parameters skipped with ::MUON_OUTCOME_OVERFLOW. Since 1.1. */
  int32_t reserved;     /**< Zero. */
} muon_step_stats;

/** Fills `size` bytes of `stats` with zeros, and sets its size. */
MUON_API muon_status muon_step_stats_init(muon_step_stats* stats, size_t size);

/**
 * Takes a whole step. Collective. It blocks until the step is done, except on CUDA when `stats` is
 * NULL: then it only queues the work, and another rank's bad input is reported by a later call.
 */
MUON_API muon_status muon_optimizer_step(muon_optimizer* optimizer, const muon_step_desc* desc,
                                         muon_step_stats* stats);

/**
 * Starts a step and returns. Collective. On the CPU the step before must be done. With several
 * ranks, bad input is reported when the step is done, so that all ranks learn of it together. The
 * caller owns the step.
 */
MUON_API muon_status muon_step_begin(muon_optimizer* optimizer, const muon_step_desc* desc,
                                     muon_step** step);

/**
 * Hands a bucket to a ::MUON_STEP_EARLY step, once its gradients are ready. Never blocks. Every
 * rank hands over every bucket, in any order; each runs once all before it are in. Tensors of other
 * buckets are ignored. Bad input skips this bucket on every rank, and is reported when the step
 * is done.
 */
MUON_API muon_status muon_step_submit(muon_step* step, const muon_bucket* bucket,
                                      const muon_tensor* tensors, int32_t num_tensors);

/** Waits up to `timeout_ms` (0: not at all), then sets `done`. If done, returns its result. */
MUON_API muon_status muon_step_query(muon_step* step, int64_t timeout_ms, int32_t* done);

/** Blocks until the step is done, and returns its result. Every bucket must be in. */
MUON_API muon_status muon_step_wait(muon_step* step);

/** Waits as muon_step_wait() does, then reads what the step did. */
MUON_API muon_status muon_step_get_stats(muon_step* step, muon_step_stats* stats);

/**
 * Releases the handle. A step that is queued whole on CUDA goes on. On one CPU rank it is finished
 * first. Any other unfinished step is aborted, which fails the optimizer. On the CPU, nothing
 * touches the caller's tensors after this returns.
 */
MUON_API void muon_step_destroy(muon_step* step);

/**
 * For a step inside the caller's CUDA graph. Call it before the capture, to prepare the step, and
 * before a replay, to give that replay new hyperparameters or pointers. Strides and Newton-Schulz
 * options must stay as captured. It queues a copy on `desc->stream`, which is not capturing. Local.
 */
MUON_API muon_status muon_optimizer_prepare_graph(muon_optimizer* optimizer,
                                                  const muon_step_desc* desc);

/** @} */

/** @defgroup checkpoint Checkpoints
 *  A folder of safetensors files that loads on any mesh.
 *  @{ */

/** Bits of muon_checkpoint_desc::flags. */
enum muon_checkpoint_flags {
  MUON_CHECKPOINT_WEIGHTS = 1 /**< Save or load the weights as well as the state. */
};

/** Describes a save or a load. */
typedef struct muon_checkpoint_desc {
  uint32_t struct_size;       /**< `sizeof(muon_checkpoint_desc)`. */
  int32_t flags;              /**< Any of ::muon_checkpoint_flags. */
  const char* path;           /**< The folder, on a file system that all ranks share. */
  const muon_tensor* tensors; /**< The weights if asked for, and any state that the caller owns. */
  int32_t num_tensors;        /**< The length of `tensors`. Other roles are ignored. */
  int32_t reserved;           /**< Zero. */
} muon_checkpoint_desc;

/** Fills `size` bytes of `desc` with the defaults. */
MUON_API muon_status muon_checkpoint_desc_init(muon_checkpoint_desc* desc, size_t size);

/**
 * Saves the state, replacing the folder's checkpoint atomically and durably. Collective and
 * blocking; between steps. On CUDA it first waits for the device.
 */
MUON_API muon_status muon_optimizer_save(muon_optimizer* optimizer,
                                         const muon_checkpoint_desc* desc);

/**
 * Loads the state by parameter name, whatever mesh saved it. A failure on any rank leaves all as
 * they were. Collective and blocking; between steps. On CUDA it first waits for the device.
 */
MUON_API muon_status muon_optimizer_load(muon_optimizer* optimizer,
                                         const muon_checkpoint_desc* desc);

/** @} */

#ifdef __cplusplus
}
#endif

#endif /* MUON_H */
