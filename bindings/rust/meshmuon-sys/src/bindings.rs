// @generated from muon.h by `cargo run -p generate`.

pub const MUON_VERSION_MAJOR: i32 = 1;
pub const MUON_VERSION_MINOR: i32 = 1;
pub const MUON_VERSION_PATCH: i32 = 0;
#[doc = "Ranks in a mesh."]
pub const MUON_MAX_RANKS: muon_limits = 65536;
#[doc = "Axes of a mesh."]
pub const MUON_MAX_AXES: muon_limits = 16;
#[doc = "Dimensions of a tensor."]
pub const MUON_MAX_DIMS: muon_limits = 8;
#[doc = "Parameters, groups or bucket descriptions in an optimizer."]
pub const MUON_MAX_PARAMS: muon_limits = 1048576;
#[doc = "Matrices in an optimizer."]
pub const MUON_MAX_MATRICES: muon_limits = 4194304;
#[doc = "Explicit boxes, sections or heads of one parameter."]
pub const MUON_MAX_BOXES: muon_limits = 65536;
#[doc = "Bytes in a name or a pattern."]
pub const MUON_MAX_NAME: muon_limits = 1024;
#[doc = "Newton-Schulz steps, and rows of a coefficient table."]
pub const MUON_MAX_NS_STEPS: muon_limits = 64;
#[doc = "Size of an NCCL unique id."]
pub const MUON_NCCL_ID_BYTES: muon_limits = 128;
#[doc = "Input past a limit is refused at once. A tensor may also have at most 2^44 elements, and a mesh 1,024 threads. Later versions may raise a limit."]
pub type muon_limits = i32;
#[doc = "The result of a call: one of muon_status_values."]
pub type muon_status = i32;
#[doc = "Success."]
pub const MUON_OK: muon_status_values = 0;
#[doc = "Bad input, on this rank or another. Nothing changed."]
pub const MUON_ERROR_INVALID_ARGUMENT: muon_status_values = 1;
#[doc = "Ranks disagree about something that they must share."]
pub const MUON_ERROR_MISMATCH: muon_status_values = 2;
#[doc = "The call cannot be made now. Nothing changed."]
pub const MUON_ERROR_INVALID_STATE: muon_status_values = 3;
#[doc = "It needs a plugin, driver, device or newer library."]
pub const MUON_ERROR_UNAVAILABLE: muon_status_values = 4;
#[doc = "Memory or threads ran out."]
pub const MUON_ERROR_OUT_OF_MEMORY: muon_status_values = 5;
#[doc = "A peer did not answer in time."]
pub const MUON_ERROR_TIMEOUT: muon_status_values = 6;
#[doc = "Communication failed, or a peer is gone."]
pub const MUON_ERROR_TRANSPORT: muon_status_values = 7;
#[doc = "The device reported an error."]
pub const MUON_ERROR_DEVICE: muon_status_values = 8;
#[doc = "The mesh was aborted, or a running step was destroyed."]
pub const MUON_ERROR_ABORTED: muon_status_values = 9;
#[doc = "A file could not be read or written."]
pub const MUON_ERROR_IO: muon_status_values = 10;
#[doc = "A checkpoint is damaged."]
pub const MUON_ERROR_CORRUPT: muon_status_values = 11;
#[doc = "A fault in the library."]
pub const MUON_ERROR_INTERNAL: muon_status_values = 12;
#[doc = "Values of muon_status."]
pub type muon_status_values = i32;
#[doc = "An element type: one of muon_dtype_values."]
pub type muon_dtype = i32;
#[doc = "fp32, unless the field says otherwise."]
pub const MUON_DTYPE_DEFAULT: muon_dtype_values = 0;
#[doc = "IEEE single precision."]
pub const MUON_DTYPE_F32: muon_dtype_values = 1;
#[doc = "bfloat16."]
pub const MUON_DTYPE_BF16: muon_dtype_values = 2;
#[doc = "IEEE half precision."]
pub const MUON_DTYPE_F16: muon_dtype_values = 3;
#[doc = "Values of muon_dtype."]
pub type muon_dtype_values = i32;
#[doc = "What a tensor is to its parameter: one of muon_role_values."]
pub type muon_role = i32;
#[doc = "The weight. Updated in place, unless there is an update tensor."]
pub const MUON_ROLE_WEIGHT: muon_role_values = 0;
#[doc = "The gradient. A step only reads it, and skips a parameter without."]
pub const MUON_ROLE_GRAD: muon_role_values = 1;
#[doc = "The momentum, or AdamW's first moment."]
pub const MUON_ROLE_MOMENTUM: muon_role_values = 2;
#[doc = "AdamW's or AdaMuon's second moment."]
pub const MUON_ROLE_VARIANCE: muon_role_values = 3;
#[doc = "The fp32 master weight. An element that no longer rounds to its weight is reset to the weight, so it needs no initial value, and follows a weight that the caller overwrites."]
pub const MUON_ROLE_MASTER: muon_role_values = 4;
#[doc = "Receives the amount to add to the weight (zero if the parameter is skipped). The weight is then only read, and is needed only for weight decay and QK-clip."]
pub const MUON_ROLE_UPDATE: muon_role_values = 5;
#[doc = "For QK-clip: the largest attention logit of each query head, dense fp32, `[heads]` or `[batch..., heads]`. The maximum over ranks is used; give 0 for a head not seen here."]
pub const MUON_ROLE_LOGITS: muon_role_values = 6;
#[doc = "The unsharded weight that muon_bucket_unshard() writes."]
pub const MUON_ROLE_FULL_WEIGHT: muon_role_values = 7;
#[doc = "The unsharded gradient that muon_bucket_reduce() reads."]
pub const MUON_ROLE_FULL_GRAD: muon_role_values = 8;
#[doc = "NorMuon's and Dion3's second moment: dense fp32, laid out as MUON_STATE_PER_NEURON says. Since 1.1."]
pub const MUON_ROLE_NEURON_VARIANCE: muon_role_values = 9;
#[doc = "Values of muon_role. Unless stated, a tensor has the shape of this rank's shard. Each has its own strides, except that a parameter's momentum, variance and master share theirs."]
pub type muon_role_values = i32;
#[doc = "The caller's memory, on the mesh's device. Calls take an array of these, in any order. On the CPU it may lie at any address; on a GPU, at a multiple of its element's size."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_tensor {
    #[doc = "`sizeof(muon_tensor)`."]
    pub struct_size: u32,
    #[doc = "The parameter's index, in the order of its description."]
    pub param: i32,
    #[doc = "What the tensor is to that parameter."]
    pub role: muon_role,
    #[doc = "The element type."]
    pub dtype: muon_dtype,
    #[doc = "The first element. NULL is the same as leaving the tensor out."]
    pub data: *mut ::core::ffi::c_void,
    #[doc = "`ndim` sizes, checked against the placement. NULL: as expected."]
    pub shape: *const i64,
    #[doc = "`ndim` strides, of any sign. NULL: dense and row-major."]
    pub strides: *const i64,
    #[doc = "The length of `shape` and `strides`."]
    pub ndim: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_tensor"][::core::mem::size_of::<muon_tensor>() - 48usize];
    ["Alignment of muon_tensor"][::core::mem::align_of::<muon_tensor>() - 8usize];
    ["Offset of field: muon_tensor::struct_size"]
        [::core::mem::offset_of!(muon_tensor, struct_size) - 0usize];
    ["Offset of field: muon_tensor::param"][::core::mem::offset_of!(muon_tensor, param) - 4usize];
    ["Offset of field: muon_tensor::role"][::core::mem::offset_of!(muon_tensor, role) - 8usize];
    ["Offset of field: muon_tensor::dtype"][::core::mem::offset_of!(muon_tensor, dtype) - 12usize];
    ["Offset of field: muon_tensor::data"][::core::mem::offset_of!(muon_tensor, data) - 16usize];
    ["Offset of field: muon_tensor::shape"][::core::mem::offset_of!(muon_tensor, shape) - 24usize];
    ["Offset of field: muon_tensor::strides"]
        [::core::mem::offset_of!(muon_tensor, strides) - 32usize];
    ["Offset of field: muon_tensor::ndim"][::core::mem::offset_of!(muon_tensor, ndim) - 40usize];
    ["Offset of field: muon_tensor::reserved"]
        [::core::mem::offset_of!(muon_tensor, reserved) - 44usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_mesh {
    _unused: [u8; 0],
}
#[doc = "Where the arithmetic runs: one of muon_device_values."]
pub type muon_device = i32;
#[doc = "The host."]
pub const MUON_DEVICE_CPU: muon_device_values = 0;
#[doc = "An NVIDIA GPU, through a plugin."]
pub const MUON_DEVICE_CUDA: muon_device_values = 1;
#[doc = "Values of muon_device."]
pub type muon_device_values = i32;
#[doc = "How ranks reach each other: one of muon_transport_values."]
pub type muon_transport = i32;
#[doc = "Ranks in one process; see muon_mesh_create_threads(). A single rank needs no more."]
pub const MUON_TRANSPORT_THREADS: muon_transport_values = 0;
#[doc = "`MPI_COMM_WORLD`. MPI is started if need be, and then ended by muon_mesh_shutdown()."]
pub const MUON_TRANSPORT_MPI_WORLD: muon_transport_values = 1;
#[doc = "The communicator in muon_mesh_desc::mpi_comm."]
pub const MUON_TRANSPORT_MPI: muon_transport_values = 2;
#[doc = "NCCL, from a unique id or a borrowed communicator."]
pub const MUON_TRANSPORT_NCCL: muon_transport_values = 3;
#[doc = "The host's own communication; see muon_callbacks."]
pub const MUON_TRANSPORT_CALLBACK: muon_transport_values = 4;
#[doc = "No transport and no device: optimizers can be planned and read, but not stepped."]
pub const MUON_TRANSPORT_PLAN_ONLY: muon_transport_values = 5;
#[doc = "Values of muon_transport."]
pub type muon_transport_values = i32;
#[doc = "One transfer of an exchange, in host memory. The library gives arrays of it: it never grows."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_message {
    #[doc = "`sizeof(muon_message)`."]
    pub struct_size: u32,
    #[doc = "The other rank, never this one."]
    pub peer: i32,
    #[doc = "The bytes to send, or where to receive them."]
    pub data: *mut ::core::ffi::c_void,
    #[doc = "Their number, which is positive and the same at both ends."]
    pub bytes: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_message"][::core::mem::size_of::<muon_message>() - 24usize];
    ["Alignment of muon_message"][::core::mem::align_of::<muon_message>() - 8usize];
    ["Offset of field: muon_message::struct_size"]
        [::core::mem::offset_of!(muon_message, struct_size) - 0usize];
    ["Offset of field: muon_message::peer"][::core::mem::offset_of!(muon_message, peer) - 4usize];
    ["Offset of field: muon_message::data"][::core::mem::offset_of!(muon_message, data) - 8usize];
    ["Offset of field: muon_message::bytes"]
        [::core::mem::offset_of!(muon_message, bytes) - 16usize];
};
#[doc = "Transfers that must all be started before any is waited for. The library fills this in."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_exchange {
    #[doc = "`sizeof(muon_exchange)`."]
    pub struct_size: u32,
    #[doc = "0 to 2^30 - 1. Transfers match by peer, tag and order."]
    pub tag: i32,
    #[doc = "At most one for each peer."]
    pub sends: *const muon_message,
    #[doc = "At most one for each peer."]
    pub receives: *const muon_message,
    #[doc = "The length of `sends`."]
    pub num_sends: i32,
    #[doc = "The length of `receives`."]
    pub num_receives: i32,
    #[doc = "The callback must give up after this long."]
    pub timeout_ms: i64,
    #[doc = "Where a failing callback may write a message."]
    pub error: *mut ::core::ffi::c_char,
    #[doc = "The bytes at `error`, the terminator included."]
    pub error_capacity: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_exchange"][::core::mem::size_of::<muon_exchange>() - 56usize];
    ["Alignment of muon_exchange"][::core::mem::align_of::<muon_exchange>() - 8usize];
    ["Offset of field: muon_exchange::struct_size"]
        [::core::mem::offset_of!(muon_exchange, struct_size) - 0usize];
    ["Offset of field: muon_exchange::tag"][::core::mem::offset_of!(muon_exchange, tag) - 4usize];
    ["Offset of field: muon_exchange::sends"]
        [::core::mem::offset_of!(muon_exchange, sends) - 8usize];
    ["Offset of field: muon_exchange::receives"]
        [::core::mem::offset_of!(muon_exchange, receives) - 16usize];
    ["Offset of field: muon_exchange::num_sends"]
        [::core::mem::offset_of!(muon_exchange, num_sends) - 24usize];
    ["Offset of field: muon_exchange::num_receives"]
        [::core::mem::offset_of!(muon_exchange, num_receives) - 28usize];
    ["Offset of field: muon_exchange::timeout_ms"]
        [::core::mem::offset_of!(muon_exchange, timeout_ms) - 32usize];
    ["Offset of field: muon_exchange::error"]
        [::core::mem::offset_of!(muon_exchange, error) - 40usize];
    ["Offset of field: muon_exchange::error_capacity"]
        [::core::mem::offset_of!(muon_exchange, error_capacity) - 48usize];
};
#[doc = "Carries out an exchange and returns when it is complete. Returns MUON_OK, MUON_ERROR_TIMEOUT or MUON_ERROR_TRANSPORT. It is called from the library's threads as well as the caller's, at the same time for different tags, and must not call the library."]
pub type muon_exchange_fn = ::core::option::Option<
    unsafe extern "C" fn(
        user: *mut ::core::ffi::c_void,
        exchange: *const muon_exchange,
    ) -> muon_status,
>;
#[doc = "Tells the host something about its `user` pointer."]
pub type muon_notify_fn =
    ::core::option::Option<unsafe extern "C" fn(user: *mut ::core::ffi::c_void)>;
#[doc = "The communication that a host framework lends. muon_mesh_create() takes it over even if it then fails, unless a `struct_size` is wrong: `release` is called exactly once."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_callbacks {
    #[doc = "`sizeof(muon_callbacks)`."]
    pub struct_size: u32,
    #[doc = "Zero."]
    reserved: i32,
    #[doc = "Passed to each function."]
    pub user: *mut ::core::ffi::c_void,
    #[doc = "Required."]
    pub exchange: muon_exchange_fn,
    #[doc = "Optional: make running exchanges return. From any thread."]
    pub abort: muon_notify_fn,
    #[doc = "Optional: called once, when `user` is no longer needed."]
    pub release: muon_notify_fn,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_callbacks"][::core::mem::size_of::<muon_callbacks>() - 40usize];
    ["Alignment of muon_callbacks"][::core::mem::align_of::<muon_callbacks>() - 8usize];
    ["Offset of field: muon_callbacks::struct_size"]
        [::core::mem::offset_of!(muon_callbacks, struct_size) - 0usize];
    ["Offset of field: muon_callbacks::reserved"]
        [::core::mem::offset_of!(muon_callbacks, reserved) - 4usize];
    ["Offset of field: muon_callbacks::user"]
        [::core::mem::offset_of!(muon_callbacks, user) - 8usize];
    ["Offset of field: muon_callbacks::exchange"]
        [::core::mem::offset_of!(muon_callbacks, exchange) - 16usize];
    ["Offset of field: muon_callbacks::abort"]
        [::core::mem::offset_of!(muon_callbacks, abort) - 24usize];
    ["Offset of field: muon_callbacks::release"]
        [::core::mem::offset_of!(muon_callbacks, release) - 32usize];
};
#[doc = "A skipped step or parameter, or what muon_optimizer_next_warning() gives."]
pub const MUON_LOG_WARNING: muon_log_level_values = 1;
#[doc = "The plan, and the choice of kernels."]
pub const MUON_LOG_INFO: muon_log_level_values = 2;
#[doc = "What each step ran, and how long it took."]
pub const MUON_LOG_DEBUG: muon_log_level_values = 3;
#[doc = "How much a log line matters. `MUON_LOG=warning`, `info` or `debug` prints to standard error."]
pub type muon_log_level_values = i32;
#[doc = "Receives one log line, from any thread, for as long as the mesh or anything made from it lives. It must not call the library."]
pub type muon_log_fn = ::core::option::Option<
    unsafe extern "C" fn(
        user: *mut ::core::ffi::c_void,
        level: i32,
        message: *const ::core::ffi::c_char,
    ),
>;
#[doc = "Describes a mesh. The defaults give one rank on the CPU."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_mesh_desc {
    #[doc = "`sizeof(muon_mesh_desc)`."]
    pub struct_size: u32,
    #[doc = "0 for a single rank."]
    pub num_axes: i32,
    #[doc = "Distinct names."]
    pub axis_names: *const *const ::core::ffi::c_char,
    #[doc = "With MPI, one may be -1: whatever the communicator leaves."]
    pub axis_sizes: *const i32,
    #[doc = "Bytes per second that a rank can send along each axis, for planning. NULL or 0: the bandwidth within a node or between nodes, by where the ranks are."]
    pub axis_bandwidths: *const f64,
    #[doc = "This rank. MPI and a borrowed NCCL communicator know it already."]
    pub rank: i32,
    #[doc = "The device, or on a plan-only mesh the one to model."]
    pub device: muon_device,
    #[doc = "Which GPU. -1: the calling thread's current one."]
    pub device_index: i32,
    #[doc = "CPU threads. 0: this rank's share of the cores it may use."]
    pub num_threads: i32,
    #[doc = "How ranks reach each other."]
    pub transport: muon_transport,
    #[doc = "For MUON_TRANSPORT_MPI: `MPI_Comm_c2f(comm)`. Duplicated."]
    pub mpi_comm: i32,
    #[doc = "For NCCL: what muon_nccl_unique_id() gave one rank."]
    pub nccl_id: *const ::core::ffi::c_void,
    #[doc = "For NCCL, instead: an `ncclComm_t` that outlives this call."]
    pub nccl_comm: *mut ::core::ffi::c_void,
    #[doc = "For MUON_TRANSPORT_CALLBACK."]
    pub callbacks: *const muon_callbacks,
    #[doc = "How long to wait for a peer. 0: ten minutes."]
    pub timeout_ms: i64,
    #[doc = "A rank's speed, for planning. 0: the device's default."]
    pub flops_per_second: f64,
    #[doc = "Optional: receives log lines of every level."]
    pub log: muon_log_fn,
    #[doc = "Passed to `log`."]
    pub log_user: *mut ::core::ffi::c_void,
    #[doc = "For planning: each node holds this many consecutive ranks. 0: found at creation; on a plan-only mesh, 8 GPUs, or all the CPU ranks. Since 1.1."]
    pub ranks_per_node: i32,
    #[doc = "The most SMs that NCCL may take from a GPU, up to 64. 0: the default, 16. Since 1.1."]
    pub communication_sms: i32,
    #[doc = "For planning: bytes per second from a rank to others of its node. 0: the default. Since 1.1."]
    pub intra_node_bandwidth: f64,
    #[doc = "For planning: bytes per second from a rank to other nodes. 0: the default. Since 1.1."]
    pub inter_node_bandwidth: f64,
    #[doc = "For planning: what a message costs beside its bytes. 0: the default. Since 1.1."]
    pub latency_seconds: f64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_mesh_desc"][::core::mem::size_of::<muon_mesh_desc>() - 144usize];
    ["Alignment of muon_mesh_desc"][::core::mem::align_of::<muon_mesh_desc>() - 8usize];
    ["Offset of field: muon_mesh_desc::struct_size"]
        [::core::mem::offset_of!(muon_mesh_desc, struct_size) - 0usize];
    ["Offset of field: muon_mesh_desc::num_axes"]
        [::core::mem::offset_of!(muon_mesh_desc, num_axes) - 4usize];
    ["Offset of field: muon_mesh_desc::axis_names"]
        [::core::mem::offset_of!(muon_mesh_desc, axis_names) - 8usize];
    ["Offset of field: muon_mesh_desc::axis_sizes"]
        [::core::mem::offset_of!(muon_mesh_desc, axis_sizes) - 16usize];
    ["Offset of field: muon_mesh_desc::axis_bandwidths"]
        [::core::mem::offset_of!(muon_mesh_desc, axis_bandwidths) - 24usize];
    ["Offset of field: muon_mesh_desc::rank"]
        [::core::mem::offset_of!(muon_mesh_desc, rank) - 32usize];
    ["Offset of field: muon_mesh_desc::device"]
        [::core::mem::offset_of!(muon_mesh_desc, device) - 36usize];
    ["Offset of field: muon_mesh_desc::device_index"]
        [::core::mem::offset_of!(muon_mesh_desc, device_index) - 40usize];
    ["Offset of field: muon_mesh_desc::num_threads"]
        [::core::mem::offset_of!(muon_mesh_desc, num_threads) - 44usize];
    ["Offset of field: muon_mesh_desc::transport"]
        [::core::mem::offset_of!(muon_mesh_desc, transport) - 48usize];
    ["Offset of field: muon_mesh_desc::mpi_comm"]
        [::core::mem::offset_of!(muon_mesh_desc, mpi_comm) - 52usize];
    ["Offset of field: muon_mesh_desc::nccl_id"]
        [::core::mem::offset_of!(muon_mesh_desc, nccl_id) - 56usize];
    ["Offset of field: muon_mesh_desc::nccl_comm"]
        [::core::mem::offset_of!(muon_mesh_desc, nccl_comm) - 64usize];
    ["Offset of field: muon_mesh_desc::callbacks"]
        [::core::mem::offset_of!(muon_mesh_desc, callbacks) - 72usize];
    ["Offset of field: muon_mesh_desc::timeout_ms"]
        [::core::mem::offset_of!(muon_mesh_desc, timeout_ms) - 80usize];
    ["Offset of field: muon_mesh_desc::flops_per_second"]
        [::core::mem::offset_of!(muon_mesh_desc, flops_per_second) - 88usize];
    ["Offset of field: muon_mesh_desc::log"]
        [::core::mem::offset_of!(muon_mesh_desc, log) - 96usize];
    ["Offset of field: muon_mesh_desc::log_user"]
        [::core::mem::offset_of!(muon_mesh_desc, log_user) - 104usize];
    ["Offset of field: muon_mesh_desc::ranks_per_node"]
        [::core::mem::offset_of!(muon_mesh_desc, ranks_per_node) - 112usize];
    ["Offset of field: muon_mesh_desc::communication_sms"]
        [::core::mem::offset_of!(muon_mesh_desc, communication_sms) - 116usize];
    ["Offset of field: muon_mesh_desc::intra_node_bandwidth"]
        [::core::mem::offset_of!(muon_mesh_desc, intra_node_bandwidth) - 120usize];
    ["Offset of field: muon_mesh_desc::inter_node_bandwidth"]
        [::core::mem::offset_of!(muon_mesh_desc, inter_node_bandwidth) - 128usize];
    ["Offset of field: muon_mesh_desc::latency_seconds"]
        [::core::mem::offset_of!(muon_mesh_desc, latency_seconds) - 136usize];
};
#[doc = "What a mesh is. Its arrays live as long as the mesh handle."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_mesh_info {
    #[doc = "`sizeof(muon_mesh_info)`."]
    pub struct_size: u32,
    #[doc = "The length of the three arrays that follow."]
    pub num_axes: i32,
    #[doc = "Each axis's name."]
    pub axis_names: *const *const ::core::ffi::c_char,
    #[doc = "Each axis's size."]
    pub axis_sizes: *const i32,
    #[doc = "This rank's place on each axis."]
    pub coordinates: *const i32,
    #[doc = "For each rank, its number in the mesh first created."]
    pub root_ranks: *const i32,
    #[doc = "This rank, within this mesh."]
    pub rank: i32,
    #[doc = "The number of ranks."]
    pub size: i32,
    #[doc = "The device."]
    pub device: muon_device,
    #[doc = "The transport."]
    pub transport: muon_transport,
    #[doc = "The CPU threads in use."]
    pub num_threads: i32,
    #[doc = "The GPU in use, or 0."]
    pub device_index: i32,
    #[doc = "For each rank, the number of its node. Since 1.1."]
    pub nodes: *const i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_mesh_info"][::core::mem::size_of::<muon_mesh_info>() - 72usize];
    ["Alignment of muon_mesh_info"][::core::mem::align_of::<muon_mesh_info>() - 8usize];
    ["Offset of field: muon_mesh_info::struct_size"]
        [::core::mem::offset_of!(muon_mesh_info, struct_size) - 0usize];
    ["Offset of field: muon_mesh_info::num_axes"]
        [::core::mem::offset_of!(muon_mesh_info, num_axes) - 4usize];
    ["Offset of field: muon_mesh_info::axis_names"]
        [::core::mem::offset_of!(muon_mesh_info, axis_names) - 8usize];
    ["Offset of field: muon_mesh_info::axis_sizes"]
        [::core::mem::offset_of!(muon_mesh_info, axis_sizes) - 16usize];
    ["Offset of field: muon_mesh_info::coordinates"]
        [::core::mem::offset_of!(muon_mesh_info, coordinates) - 24usize];
    ["Offset of field: muon_mesh_info::root_ranks"]
        [::core::mem::offset_of!(muon_mesh_info, root_ranks) - 32usize];
    ["Offset of field: muon_mesh_info::rank"]
        [::core::mem::offset_of!(muon_mesh_info, rank) - 40usize];
    ["Offset of field: muon_mesh_info::size"]
        [::core::mem::offset_of!(muon_mesh_info, size) - 44usize];
    ["Offset of field: muon_mesh_info::device"]
        [::core::mem::offset_of!(muon_mesh_info, device) - 48usize];
    ["Offset of field: muon_mesh_info::transport"]
        [::core::mem::offset_of!(muon_mesh_info, transport) - 52usize];
    ["Offset of field: muon_mesh_info::num_threads"]
        [::core::mem::offset_of!(muon_mesh_info, num_threads) - 56usize];
    ["Offset of field: muon_mesh_info::device_index"]
        [::core::mem::offset_of!(muon_mesh_info, device_index) - 60usize];
    ["Offset of field: muon_mesh_info::nodes"]
        [::core::mem::offset_of!(muon_mesh_info, nodes) - 64usize];
};
#[doc = "Every rank of the axis holds the same elements."]
pub const MUON_PLACEMENT_REPLICATE: muon_placement_values = 0;
#[doc = "Dimension `dim` is cut into chunks of the rounded-up size; the last may be short or empty."]
pub const MUON_PLACEMENT_SHARD: muon_placement_values = 1;
#[doc = "Dimension `dim` is cut into `split_factor` parts, each is sharded, and a rank joins its chunks. This is FSDP on a dimension that a later axis shards too."]
pub const MUON_PLACEMENT_STRIDED_SHARD: muon_placement_values = 2;
#[doc = "Rank `owner` of the axis holds everything, the others nothing."]
pub const MUON_PLACEMENT_OWNED: muon_placement_values = 3;
#[doc = "What the other axes leave is flattened row-major, and rank `i` of the axis holds elements `cuts[i]` to `cuts[i + 1]`, as a 1-D tensor. At most one axis can be flat."]
pub const MUON_PLACEMENT_FLAT: muon_placement_values = 4;
#[doc = "Values of muon_placement::kind."]
pub type muon_placement_values = i32;
#[doc = "How one mesh axis divides a tensor. Axes apply in order, each to what the earlier ones left."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_placement {
    #[doc = "`sizeof(muon_placement)`."]
    pub struct_size: u32,
    #[doc = "One of muon_placement_values."]
    pub kind: i32,
    #[doc = "The dimension to shard. A negative one counts from the end."]
    pub dim: i32,
    #[doc = "For a strided shard."]
    pub split_factor: i32,
    #[doc = "For an owned tensor: a coordinate on this axis."]
    pub owner: i32,
    #[doc = "For a flat range: the axis's size plus one."]
    pub num_cuts: i32,
    #[doc = "For a flat range: ascending, from 0 to the number of elements."]
    pub cuts: *const i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_placement"][::core::mem::size_of::<muon_placement>() - 32usize];
    ["Alignment of muon_placement"][::core::mem::align_of::<muon_placement>() - 8usize];
    ["Offset of field: muon_placement::struct_size"]
        [::core::mem::offset_of!(muon_placement, struct_size) - 0usize];
    ["Offset of field: muon_placement::kind"]
        [::core::mem::offset_of!(muon_placement, kind) - 4usize];
    ["Offset of field: muon_placement::dim"][::core::mem::offset_of!(muon_placement, dim) - 8usize];
    ["Offset of field: muon_placement::split_factor"]
        [::core::mem::offset_of!(muon_placement, split_factor) - 12usize];
    ["Offset of field: muon_placement::owner"]
        [::core::mem::offset_of!(muon_placement, owner) - 16usize];
    ["Offset of field: muon_placement::num_cuts"]
        [::core::mem::offset_of!(muon_placement, num_cuts) - 20usize];
    ["Offset of field: muon_placement::cuts"]
        [::core::mem::offset_of!(muon_placement, cuts) - 24usize];
};
#[doc = "A block of the tensor that one rank holds. The library gives arrays of it: it never grows."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_box {
    #[doc = "`sizeof(muon_box)`."]
    pub struct_size: u32,
    #[doc = "The holder, within the parameter's mesh."]
    pub rank: i32,
    #[doc = "Its first index in the global tensor, for each dimension."]
    pub origin: *const i64,
    #[doc = "Its size in each dimension."]
    pub extent: *const i64,
    #[doc = "Its first index in the rank's local tensor. NULL: zeros."]
    pub local_origin: *const i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_box"][::core::mem::size_of::<muon_box>() - 32usize];
    ["Alignment of muon_box"][::core::mem::align_of::<muon_box>() - 8usize];
    ["Offset of field: muon_box::struct_size"]
        [::core::mem::offset_of!(muon_box, struct_size) - 0usize];
    ["Offset of field: muon_box::rank"][::core::mem::offset_of!(muon_box, rank) - 4usize];
    ["Offset of field: muon_box::origin"][::core::mem::offset_of!(muon_box, origin) - 8usize];
    ["Offset of field: muon_box::extent"][::core::mem::offset_of!(muon_box, extent) - 16usize];
    ["Offset of field: muon_box::local_origin"]
        [::core::mem::offset_of!(muon_box, local_origin) - 24usize];
};
#[doc = "Which matrices a tensor holds. Negative axes count from the end. Axes left unnamed become batch axes if outputs and inputs are both given, and otherwise whichever of the two is not. If neither is, the first one left is the output. A 3-D tensor must name some axis."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_view {
    #[doc = "`sizeof(muon_view)`."]
    pub struct_size: u32,
    #[doc = "The length of `batch_axes`."]
    pub num_batch_axes: i32,
    #[doc = "The length of `output_axes`."]
    pub num_output_axes: i32,
    #[doc = "The length of `input_axes`."]
    pub num_input_axes: i32,
    #[doc = "Each index along these is a separate matrix."]
    pub batch_axes: *const i32,
    #[doc = "Flattened, in this order, into the rows."]
    pub output_axes: *const i32,
    #[doc = "Flattened, in this order, into the columns."]
    pub input_axes: *const i32,
    #[doc = "Cuts the rows into matrices of these heights, as for fused QKV."]
    pub sections: *const i64,
    #[doc = "The length of `sections`."]
    pub num_sections: i32,
    #[doc = "With sections: the rows are this many query groups, each with an equal share of every section. A section's shares form one matrix. 0 or 1: not interleaved."]
    pub query_groups: i32,
    #[doc = "Instead of sections: cuts the rows into this many equal matrices."]
    pub heads: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_view"][::core::mem::size_of::<muon_view>() - 64usize];
    ["Alignment of muon_view"][::core::mem::align_of::<muon_view>() - 8usize];
    ["Offset of field: muon_view::struct_size"]
        [::core::mem::offset_of!(muon_view, struct_size) - 0usize];
    ["Offset of field: muon_view::num_batch_axes"]
        [::core::mem::offset_of!(muon_view, num_batch_axes) - 4usize];
    ["Offset of field: muon_view::num_output_axes"]
        [::core::mem::offset_of!(muon_view, num_output_axes) - 8usize];
    ["Offset of field: muon_view::num_input_axes"]
        [::core::mem::offset_of!(muon_view, num_input_axes) - 12usize];
    ["Offset of field: muon_view::batch_axes"]
        [::core::mem::offset_of!(muon_view, batch_axes) - 16usize];
    ["Offset of field: muon_view::output_axes"]
        [::core::mem::offset_of!(muon_view, output_axes) - 24usize];
    ["Offset of field: muon_view::input_axes"]
        [::core::mem::offset_of!(muon_view, input_axes) - 32usize];
    ["Offset of field: muon_view::sections"]
        [::core::mem::offset_of!(muon_view, sections) - 40usize];
    ["Offset of field: muon_view::num_sections"]
        [::core::mem::offset_of!(muon_view, num_sections) - 48usize];
    ["Offset of field: muon_view::query_groups"]
        [::core::mem::offset_of!(muon_view, query_groups) - 52usize];
    ["Offset of field: muon_view::heads"][::core::mem::offset_of!(muon_view, heads) - 56usize];
    ["Offset of field: muon_view::reserved"]
        [::core::mem::offset_of!(muon_view, reserved) - 60usize];
};
#[doc = "The query heads."]
pub const MUON_ATTENTION_Q: muon_attention_values = 0;
#[doc = "The key heads."]
pub const MUON_ATTENTION_K: muon_attention_values = 1;
#[doc = "All query heads, all key heads, then any other rows."]
pub const MUON_ATTENTION_QKV: muon_attention_values = 2;
#[doc = "For each key head: its query heads, itself, other rows."]
pub const MUON_ATTENTION_QKV_INTERLEAVED: muon_attention_values = 3;
#[doc = "Values of muon_attention::kind: what the output rows hold."]
pub type muon_attention_values = i32;
#[doc = "Which attention heads a weight's or bias's output rows belong to, for QK-clip."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_attention {
    #[doc = "`sizeof(muon_attention)`."]
    pub struct_size: u32,
    #[doc = "One of muon_attention_values."]
    pub kind: i32,
    #[doc = "The number of query heads."]
    pub query_heads: i32,
    #[doc = "The number of key heads. 0: the same."]
    pub key_heads: i32,
    #[doc = "The rows of one head."]
    pub head_size: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_attention"][::core::mem::size_of::<muon_attention>() - 24usize];
    ["Alignment of muon_attention"][::core::mem::align_of::<muon_attention>() - 8usize];
    ["Offset of field: muon_attention::struct_size"]
        [::core::mem::offset_of!(muon_attention, struct_size) - 0usize];
    ["Offset of field: muon_attention::kind"]
        [::core::mem::offset_of!(muon_attention, kind) - 4usize];
    ["Offset of field: muon_attention::query_heads"]
        [::core::mem::offset_of!(muon_attention, query_heads) - 8usize];
    ["Offset of field: muon_attention::key_heads"]
        [::core::mem::offset_of!(muon_attention, key_heads) - 12usize];
    ["Offset of field: muon_attention::head_size"]
        [::core::mem::offset_of!(muon_attention, head_size) - 16usize];
};
#[doc = "How a matrix reaches Newton-Schulz: one of muon_strategy_values."]
pub type muon_strategy = i32;
#[doc = "As a request: an owner, but replicas repeat the work where the cost model finds that quicker."]
pub const MUON_STRATEGY_AUTO: muon_strategy_values = 0;
#[doc = "Reported only: one rank holds it whole, and nothing moves."]
pub const MUON_STRATEGY_LOCAL: muon_strategy_values = 1;
#[doc = "It goes to one owner and back. As a request: never repeat work."]
pub const MUON_STRATEGY_OWNER: muon_strategy_values = 2;
#[doc = "Reported only: the result also goes to replicas."]
pub const MUON_STRATEGY_OWNER_ACROSS_REPLICAS: muon_strategy_values = 3;
#[doc = "Several ranks orthogonalise it. As a request: every holder gathers it and does so."]
pub const MUON_STRATEGY_DUPLICATED: muon_strategy_values = 4;
#[doc = "It stays sharded on one side, and its Gram matrix is summed over ranks. The result is the same to rounding. It needs Muon or AdaMuon, Frobenius preconditioning, and equally many replicas of each shard. It is refused with `adaptive`, `balance_rows`, and Muon's `renormalize`."]
pub const MUON_STRATEGY_DISTRIBUTED_GRAM: muon_strategy_values = 5;
#[doc = "Each shard is its own matrix. This changes the result. It is refused for NorMuon and Dion3."]
pub const MUON_STRATEGY_BLOCKWISE: muon_strategy_values = 6;
#[doc = "Values of muon_strategy."]
pub type muon_strategy_values = i32;
#[doc = "Local tensors may extend past the end of the shard."]
pub const MUON_PARAM_PADDED: muon_param_flags = 1;
#[doc = "The caller passes the state tensors, zeroed at first."]
pub const MUON_PARAM_CALLER_STATE: muon_param_flags = 2;
#[doc = "Keep an fp32 copy of the weight as part of the state."]
pub const MUON_PARAM_MASTER_WEIGHTS: muon_param_flags = 4;
#[doc = "Round a bf16 weight up or down at random, so that on average it takes the whole update. Every mesh draws alike. It changes nothing for fp32, and is refused for fp16, with a master weight, and with an update tensor. Since 1.1."]
pub const MUON_PARAM_STOCHASTIC_ROUNDING: muon_param_flags = 8;
#[doc = "On CUDA: the state lies in pinned host memory, which the kernels read and write in place. With MUON_PARAM_CALLER_STATE the caller pins it. It changes nothing on the CPU. Since 1.1."]
pub const MUON_PARAM_OFFLOAD_STATE: muon_param_flags = 16;
#[doc = "Bits of muon_param_desc::flags."]
pub type muon_param_flags = i32;
#[doc = "Describes a parameter. Every rank gives the same description."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_param_desc {
    #[doc = "`sizeof(muon_param_desc)`."]
    pub struct_size: u32,
    #[doc = "The length of `shape`."]
    pub ndim: i32,
    #[doc = "Unique, in UTF-8. Keys checkpoints and bucket patterns."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "The global logical shape, without padding."]
    pub shape: *const i64,
    #[doc = "Its mesh: a relative of the optimizer's, within its ranks. NULL: the optimizer's. The parameter is replicated along the axes that a sub-mesh leaves out."]
    pub mesh: *const muon_mesh,
    #[doc = "One for each axis of the mesh. NULL: replicated."]
    pub placements: *const muon_placement,
    #[doc = "Instead of placements: every rank's boxes. Two ranks hold the same boxes or disjoint ones."]
    pub boxes: *const muon_box,
    #[doc = "The length of `placements`."]
    pub num_placements: i32,
    #[doc = "The length of `boxes`."]
    pub num_boxes: i32,
    #[doc = "NULL: the default view."]
    pub view: *const muon_view,
    #[doc = "Optional: takes part in QK-clip."]
    pub attention: *const muon_attention,
    #[doc = "The index of its group."]
    pub group: i32,
    #[doc = "The type of the moments that the library allocates."]
    pub state_dtype: muon_dtype,
    #[doc = "Unless automatic, it overrides its bucket's."]
    pub strategy: muon_strategy,
    #[doc = "Any of muon_param_flags."]
    pub flags: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_param_desc"][::core::mem::size_of::<muon_param_desc>() - 88usize];
    ["Alignment of muon_param_desc"][::core::mem::align_of::<muon_param_desc>() - 8usize];
    ["Offset of field: muon_param_desc::struct_size"]
        [::core::mem::offset_of!(muon_param_desc, struct_size) - 0usize];
    ["Offset of field: muon_param_desc::ndim"]
        [::core::mem::offset_of!(muon_param_desc, ndim) - 4usize];
    ["Offset of field: muon_param_desc::name"]
        [::core::mem::offset_of!(muon_param_desc, name) - 8usize];
    ["Offset of field: muon_param_desc::shape"]
        [::core::mem::offset_of!(muon_param_desc, shape) - 16usize];
    ["Offset of field: muon_param_desc::mesh"]
        [::core::mem::offset_of!(muon_param_desc, mesh) - 24usize];
    ["Offset of field: muon_param_desc::placements"]
        [::core::mem::offset_of!(muon_param_desc, placements) - 32usize];
    ["Offset of field: muon_param_desc::boxes"]
        [::core::mem::offset_of!(muon_param_desc, boxes) - 40usize];
    ["Offset of field: muon_param_desc::num_placements"]
        [::core::mem::offset_of!(muon_param_desc, num_placements) - 48usize];
    ["Offset of field: muon_param_desc::num_boxes"]
        [::core::mem::offset_of!(muon_param_desc, num_boxes) - 52usize];
    ["Offset of field: muon_param_desc::view"]
        [::core::mem::offset_of!(muon_param_desc, view) - 56usize];
    ["Offset of field: muon_param_desc::attention"]
        [::core::mem::offset_of!(muon_param_desc, attention) - 64usize];
    ["Offset of field: muon_param_desc::group"]
        [::core::mem::offset_of!(muon_param_desc, group) - 72usize];
    ["Offset of field: muon_param_desc::state_dtype"]
        [::core::mem::offset_of!(muon_param_desc, state_dtype) - 76usize];
    ["Offset of field: muon_param_desc::strategy"]
        [::core::mem::offset_of!(muon_param_desc, strategy) - 80usize];
    ["Offset of field: muon_param_desc::flags"]
        [::core::mem::offset_of!(muon_param_desc, flags) - 84usize];
};
#[doc = "Orthogonalised momentum, for matrices."]
pub const MUON_ALGORITHM_MUON: muon_algorithm_values = 0;
#[doc = "AdamW, for everything else."]
pub const MUON_ALGORITHM_ADAMW: muon_algorithm_values = 1;
#[doc = "Muon, with each neuron of O divided by its running root mean square, and O's norm kept. Since 1.1."]
pub const MUON_ALGORITHM_NORMUON: muon_algorithm_values = 2;
#[doc = "Muon, with each element of O divided by its running root mean square. Since 1.1."]
pub const MUON_ALGORITHM_ADAMUON: muon_algorithm_values = 3;
#[doc = "M takes in G whole. Only the `fraction` of M's slices with the largest L1 norms is orthogonalised, applied and decayed by mu. Slices are rows if r <= c, and else columns. Since 1.1."]
pub const MUON_ALGORITHM_DION2: muon_algorithm_values = 4;
#[doc = "Dion2 on rows, with NorMuon applied to the chosen ones. Since 1.1."]
pub const MUON_ALGORITHM_DION3: muon_algorithm_values = 5;
#[doc = "For any shape: the sign of mu M + (1 - mu) G. M then averages G by `beta2`. Since 1.1."]
pub const MUON_ALGORITHM_LION: muon_algorithm_values = 6;
#[doc = "Values of muon_group_desc::algorithm."]
pub type muon_algorithm_values = i32;
#[doc = "Each row."]
pub const MUON_NEURONS_ROWS: muon_neurons_values = 0;
#[doc = "Each row if r >= c, and otherwise each column."]
pub const MUON_NEURONS_LONG_SIDE: muon_neurons_values = 1;
#[doc = "Values of muon_group_desc::neurons: what NorMuon keeps a variance for. Since 1.1."]
pub type muon_neurons_values = i32;
#[doc = "sqrt(v) + variance_eps."]
pub const MUON_VARIANCE_ADD: muon_variance_guard_values = 0;
#[doc = "sqrt(max(v, variance_eps))."]
pub const MUON_VARIANCE_MAX: muon_variance_guard_values = 1;
#[doc = "Values of muon_group_desc::variance_guard: what O is divided by, for a second moment v. Since 1.1."]
pub type muon_variance_guard_values = i32;
#[doc = "M = mu M + (1 - mu) G."]
pub const MUON_MOMENTUM_EMA: muon_momentum_values = 0;
#[doc = "M = mu M + G."]
pub const MUON_MOMENTUM_SUM: muon_momentum_values = 1;
#[doc = "The EMA, divided by 1 - mu^t where it is used."]
pub const MUON_MOMENTUM_BIAS_CORRECTED: muon_momentum_values = 2;
#[doc = "Values of muon_group_desc::momentum_form."]
pub type muon_momentum_values = i32;
#[doc = "Divide by max(norm, eps)."]
pub const MUON_NORM_MAX: muon_norm_values = 0;
#[doc = "Divide by norm + eps."]
pub const MUON_NORM_ADD: muon_norm_values = 1;
#[doc = "Values of muon_group_desc::norm: how `eps` guards the division of U by its norm."]
pub type muon_norm_values = i32;
#[doc = "sqrt(max(1, r / c))."]
pub const MUON_SCALE_SHAPE: muon_scale_values = 0;
#[doc = "sqrt(max(r, c)). Times 0.2, it matches AdamW's RMS."]
pub const MUON_SCALE_LONG_SIDE: muon_scale_values = 1;
#[doc = "sqrt(r / c)."]
pub const MUON_SCALE_RATIO: muon_scale_values = 2;
#[doc = "1."]
pub const MUON_SCALE_NONE: muon_scale_values = 3;
#[doc = "Values of muon_group_desc::scale: what multiplies an orthogonalised matrix."]
pub type muon_scale_values = i32;
#[doc = "W shrinks by lr * weight_decay."]
pub const MUON_DECAY_DECOUPLED: muon_decay_values = 0;
#[doc = "W shrinks by lr * scale * weight_decay."]
pub const MUON_DECAY_DECOUPLED_SCALED: muon_decay_values = 1;
#[doc = "weight_decay * W is added to the gradient."]
pub const MUON_DECAY_L2: muon_decay_values = 2;
#[doc = "Values of muon_group_desc::decay."]
pub type muon_decay_values = i32;
#[doc = "By its Frobenius norm."]
pub const MUON_PRECONDITION_FROBENIUS: muon_preconditioning_values = 0;
#[doc = "By its largest singular value."]
pub const MUON_PRECONDITION_SPECTRAL: muon_preconditioning_values = 1;
#[doc = "Each row by the root of its Gram row's absolute sum."]
pub const MUON_PRECONDITION_AOL: muon_preconditioning_values = 2;
#[doc = "By the root of its Gram matrix's Frobenius norm."]
pub const MUON_PRECONDITION_SCHATTEN: muon_preconditioning_values = 3;
#[doc = "Values of muon_group_desc::preconditioning: how U is scaled before the first step."]
pub type muon_preconditioning_values = i32;
#[doc = "(3.4445, -4.7750, 2.0315) at every step."]
pub const MUON_TABLE_JORDAN: muon_table_values = 0;
#[doc = "Five rows, which cycle."]
pub const MUON_TABLE_QUINTIC: muon_table_values = 1;
#[doc = "Eight rows at safety factor 1.01; the last repeats."]
pub const MUON_TABLE_POLAR_EXPRESS: muon_table_values = 2;
#[doc = "Jordan eight times, then (2, -1.5, 0.5)."]
pub const MUON_TABLE_DEEPSEEK_V4: muon_table_values = 3;
#[doc = "The rows in muon_group_desc::coefficients, which cycle."]
pub const MUON_TABLE_CUSTOM: muon_table_values = 4;
#[doc = "dion's and nanochat's five rows; the last repeats. Since 1.1."]
pub const MUON_TABLE_POLAR_EXPRESS_5: muon_table_values = 5;
#[doc = "Four rows, which cycle, made for MUON_PRECONDITION_AOL. Since 1.1."]
pub const MUON_TABLE_AOL: muon_table_values = 6;
#[doc = "Five Chebyshev-accelerated rows; the last repeats. Since 1.1."]
pub const MUON_TABLE_CANS: muon_table_values = 7;
#[doc = "Not a table, but the Polar Switch iteration, which stands in for five Polar Express steps with less arithmetic. `ns_steps` is not used. It needs Frobenius preconditioning, fp32 or fp16, and no `safety_factor` or `norm_factor` between 0 and 1. Since 1.1."]
pub const MUON_TABLE_POLAR_SWITCH: muon_table_values = 8;
#[doc = "Values of muon_group_desc::table: the coefficients (a, b, c) of each Newton-Schulz step."]
pub type muon_table_values = i32;
#[doc = "The Gram form where it is less work, restarted as the table and the precision require."]
pub const MUON_NS_FORM_AUTO: muon_ns_form_values = 0;
#[doc = "The standard iteration."]
pub const MUON_NS_FORM_STANDARD: muon_ns_form_values = 1;
#[doc = "Values of muon_group_desc::ns_form: how Newton-Schulz is evaluated. They agree to rounding."]
pub type muon_ns_form_values = i32;
#[doc = "torch.optim.Muon and torchtitan."]
pub const MUON_PRESET_TORCH: muon_preset_values = 0;
#[doc = "optax and MaxText."]
pub const MUON_PRESET_OPTAX: muon_preset_values = 1;
#[doc = "Megatron Core and Primus."]
pub const MUON_PRESET_MEGATRON: muon_preset_values = 2;
#[doc = "Motif's Parallel Muon."]
pub const MUON_PRESET_MOTIF: muon_preset_values = 3;
#[doc = "torch.optim.AdamW."]
pub const MUON_PRESET_ADAMW: muon_preset_values = 4;
#[doc = "dion's Muon. Since 1.1."]
pub const MUON_PRESET_DION: muon_preset_values = 5;
#[doc = "dion's NorMuon. Since 1.1."]
pub const MUON_PRESET_NORMUON: muon_preset_values = 6;
#[doc = "dion's Dion2. Since 1.1."]
pub const MUON_PRESET_DION2: muon_preset_values = 7;
#[doc = "dion's Dion3. Since 1.1."]
pub const MUON_PRESET_DION3: muon_preset_values = 8;
#[doc = "nanochat's NorMuon. Since 1.1."]
pub const MUON_PRESET_NANOCHAT: muon_preset_values = 9;
#[doc = "timm's Muon. Since 1.1."]
pub const MUON_PRESET_TIMM: muon_preset_values = 10;
#[doc = "timm's AdaMuon. Since 1.1."]
pub const MUON_PRESET_TIMM_ADAMUON: muon_preset_values = 11;
#[doc = "Emerging-Optimizers' Muon. Since 1.1."]
pub const MUON_PRESET_EMERGING: muon_preset_values = 12;
#[doc = "Emerging-Optimizers' NorMuon. Since 1.1."]
pub const MUON_PRESET_EMERGING_NORMUON: muon_preset_values = 13;
#[doc = "Emerging-Optimizers' AdaMuon. Since 1.1."]
pub const MUON_PRESET_EMERGING_ADAMUON: muon_preset_values = 14;
#[doc = "KellerJordan's Muon. Since 1.1."]
pub const MUON_PRESET_KELLER_JORDAN: muon_preset_values = 15;
#[doc = "KellerJordan's AdamW. Since 1.1."]
pub const MUON_PRESET_KELLER_JORDAN_ADAMW: muon_preset_values = 16;
#[doc = "Lion: lr 1e-4, betas 0.9 and 0.99. Since 1.1."]
pub const MUON_PRESET_LION: muon_preset_values = 17;
#[doc = "Arguments of muon_group_desc_init_preset()."]
pub type muon_preset_values = i32;
#[doc = "The hyperparameters of some parameters. Every rank gives the same values. Zero is not their default: start from muon_group_desc_init(), or for AdamW from MUON_PRESET_ADAMW."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_group_desc {
    #[doc = "`sizeof(muon_group_desc)`."]
    pub struct_size: u32,
    #[doc = "One of muon_algorithm_values. It cannot change later."]
    pub algorithm: i32,
    #[doc = "The learning rate."]
    pub lr: f64,
    #[doc = "See `decay`."]
    pub weight_decay: f64,
    #[doc = "mu, or AdamW's and Lion's beta1."]
    pub momentum: f64,
    #[doc = "The decay of the second moment, or of Lion's momentum."]
    pub beta2: f64,
    #[doc = "For Muon's norm, or AdamW's denominator."]
    pub eps: f64,
    #[doc = "Multiplies `scale`."]
    pub scale_factor: f64,
    #[doc = "QK-clip's largest allowed logit. 0: no clipping."]
    pub qk_threshold: f64,
    #[doc = "Maps each row to (a / s, b / s^3, c / s^5). 0: none."]
    pub safety_factor: f64,
    #[doc = "For MUON_TABLE_CUSTOM: a, b, c for each row."]
    pub coefficients: *const f64,
    #[doc = "The number of those rows."]
    pub num_coefficient_rows: i32,
    #[doc = "One of muon_table_values."]
    pub table: i32,
    #[doc = "Newton-Schulz steps."]
    pub ns_steps: i32,
    #[doc = "Non-zero: Nesterov momentum, for AdamW too. Dion2, Dion3 and Lion refuse it."]
    pub nesterov: i32,
    #[doc = "One of muon_momentum_values."]
    pub momentum_form: i32,
    #[doc = "One of muon_norm_values."]
    pub norm: i32,
    #[doc = "One of muon_scale_values."]
    pub scale: i32,
    #[doc = "One of muon_decay_values."]
    pub decay: i32,
    #[doc = "One of muon_preconditioning_values."]
    pub preconditioning: i32,
    #[doc = "Non-zero: multiply the result by its inner product with U."]
    pub adaptive: i32,
    #[doc = "One of muon_ns_form_values."]
    pub ns_form: i32,
    #[doc = "Non-zero: decoupled decay spares the elements that the update moves away from zero. Since 1.1."]
    pub cautious: i32,
    #[doc = "Multiplies U's norm before `eps` guards it. 0: 1. Since 1.1."]
    pub norm_factor: f64,
    #[doc = "For NorMuon, AdaMuon and Dion3: see `variance_guard`. Since 1.1."]
    pub variance_eps: f64,
    #[doc = "For Dion2 and Dion3: above 0, and at most 1. It cannot change later. Since 1.1."]
    pub fraction: f64,
    #[doc = "One of muon_variance_guard_values. Since 1.1."]
    pub variance_guard: i32,
    #[doc = "For NorMuon: one of muon_neurons_values. It cannot change later. Since 1.1."]
    pub neurons: i32,
    #[doc = "Non-zero: U's rows are first scaled to equal norms, and U keeps its own norm. It cannot change later. Since 1.1."]
    pub balance_rows: i32,
    #[doc = "Non-zero: O, or under AdaMuon its quotient, is scaled to the norm of an orthogonal matrix, the root of its shorter side. It cannot change later. Since 1.1."]
    pub renormalize: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_group_desc"][::core::mem::size_of::<muon_group_desc>() - 168usize];
    ["Alignment of muon_group_desc"][::core::mem::align_of::<muon_group_desc>() - 8usize];
    ["Offset of field: muon_group_desc::struct_size"]
        [::core::mem::offset_of!(muon_group_desc, struct_size) - 0usize];
    ["Offset of field: muon_group_desc::algorithm"]
        [::core::mem::offset_of!(muon_group_desc, algorithm) - 4usize];
    ["Offset of field: muon_group_desc::lr"][::core::mem::offset_of!(muon_group_desc, lr) - 8usize];
    ["Offset of field: muon_group_desc::weight_decay"]
        [::core::mem::offset_of!(muon_group_desc, weight_decay) - 16usize];
    ["Offset of field: muon_group_desc::momentum"]
        [::core::mem::offset_of!(muon_group_desc, momentum) - 24usize];
    ["Offset of field: muon_group_desc::beta2"]
        [::core::mem::offset_of!(muon_group_desc, beta2) - 32usize];
    ["Offset of field: muon_group_desc::eps"]
        [::core::mem::offset_of!(muon_group_desc, eps) - 40usize];
    ["Offset of field: muon_group_desc::scale_factor"]
        [::core::mem::offset_of!(muon_group_desc, scale_factor) - 48usize];
    ["Offset of field: muon_group_desc::qk_threshold"]
        [::core::mem::offset_of!(muon_group_desc, qk_threshold) - 56usize];
    ["Offset of field: muon_group_desc::safety_factor"]
        [::core::mem::offset_of!(muon_group_desc, safety_factor) - 64usize];
    ["Offset of field: muon_group_desc::coefficients"]
        [::core::mem::offset_of!(muon_group_desc, coefficients) - 72usize];
    ["Offset of field: muon_group_desc::num_coefficient_rows"]
        [::core::mem::offset_of!(muon_group_desc, num_coefficient_rows) - 80usize];
    ["Offset of field: muon_group_desc::table"]
        [::core::mem::offset_of!(muon_group_desc, table) - 84usize];
    ["Offset of field: muon_group_desc::ns_steps"]
        [::core::mem::offset_of!(muon_group_desc, ns_steps) - 88usize];
    ["Offset of field: muon_group_desc::nesterov"]
        [::core::mem::offset_of!(muon_group_desc, nesterov) - 92usize];
    ["Offset of field: muon_group_desc::momentum_form"]
        [::core::mem::offset_of!(muon_group_desc, momentum_form) - 96usize];
    ["Offset of field: muon_group_desc::norm"]
        [::core::mem::offset_of!(muon_group_desc, norm) - 100usize];
    ["Offset of field: muon_group_desc::scale"]
        [::core::mem::offset_of!(muon_group_desc, scale) - 104usize];
    ["Offset of field: muon_group_desc::decay"]
        [::core::mem::offset_of!(muon_group_desc, decay) - 108usize];
    ["Offset of field: muon_group_desc::preconditioning"]
        [::core::mem::offset_of!(muon_group_desc, preconditioning) - 112usize];
    ["Offset of field: muon_group_desc::adaptive"]
        [::core::mem::offset_of!(muon_group_desc, adaptive) - 116usize];
    ["Offset of field: muon_group_desc::ns_form"]
        [::core::mem::offset_of!(muon_group_desc, ns_form) - 120usize];
    ["Offset of field: muon_group_desc::cautious"]
        [::core::mem::offset_of!(muon_group_desc, cautious) - 124usize];
    ["Offset of field: muon_group_desc::norm_factor"]
        [::core::mem::offset_of!(muon_group_desc, norm_factor) - 128usize];
    ["Offset of field: muon_group_desc::variance_eps"]
        [::core::mem::offset_of!(muon_group_desc, variance_eps) - 136usize];
    ["Offset of field: muon_group_desc::fraction"]
        [::core::mem::offset_of!(muon_group_desc, fraction) - 144usize];
    ["Offset of field: muon_group_desc::variance_guard"]
        [::core::mem::offset_of!(muon_group_desc, variance_guard) - 152usize];
    ["Offset of field: muon_group_desc::neurons"]
        [::core::mem::offset_of!(muon_group_desc, neurons) - 156usize];
    ["Offset of field: muon_group_desc::balance_rows"]
        [::core::mem::offset_of!(muon_group_desc, balance_rows) - 160usize];
    ["Offset of field: muon_group_desc::renormalize"]
        [::core::mem::offset_of!(muon_group_desc, renormalize) - 164usize];
};
#[doc = "The parameter's shape and placements. Such tensors of one parameter share their strides."]
pub const MUON_STATE_LIKE_WEIGHT: muon_state_layout_values = 0;
#[doc = "`[batch..., neurons]`: the view's batch axes, and then the neurons of each matrix in turn. It keeps the placements that are owned or that shard a batch axis, and is replicated along all other axes, and with explicit boxes."]
pub const MUON_STATE_PER_NEURON: muon_state_layout_values = 1;
#[doc = "Values of muon_state_info::layout: a state tensor's shape, and where it lives. Since 1.1."]
pub type muon_state_layout_values = i32;
#[doc = "An update rule. Its name is static. Since 1.1."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_algorithm_info {
    #[doc = "`sizeof(muon_algorithm_info)`."]
    pub struct_size: u32,
    #[doc = "Non-zero if it orthogonalises; otherwise it takes any shape."]
    pub has_matrices: i32,
    #[doc = "As in checkpoints and the plan's JSON, such as \"normuon\"."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "Its state tensors, not counting a master weight."]
    pub num_states: i32,
    #[doc = "How many muon_algorithm_values this library has."]
    pub num_algorithms: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_algorithm_info"][::core::mem::size_of::<muon_algorithm_info>() - 24usize];
    ["Alignment of muon_algorithm_info"][::core::mem::align_of::<muon_algorithm_info>() - 8usize];
    ["Offset of field: muon_algorithm_info::struct_size"]
        [::core::mem::offset_of!(muon_algorithm_info, struct_size) - 0usize];
    ["Offset of field: muon_algorithm_info::has_matrices"]
        [::core::mem::offset_of!(muon_algorithm_info, has_matrices) - 4usize];
    ["Offset of field: muon_algorithm_info::name"]
        [::core::mem::offset_of!(muon_algorithm_info, name) - 8usize];
    ["Offset of field: muon_algorithm_info::num_states"]
        [::core::mem::offset_of!(muon_algorithm_info, num_states) - 16usize];
    ["Offset of field: muon_algorithm_info::num_algorithms"]
        [::core::mem::offset_of!(muon_algorithm_info, num_algorithms) - 20usize];
};
#[doc = "One state tensor. Its name is static, and its arrays live as those of muon_param_info do. Since 1.1."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_state_info {
    #[doc = "`sizeof(muon_state_info)`."]
    pub struct_size: u32,
    #[doc = "The role under which it is passed and read."]
    pub role: muon_role,
    #[doc = "As in checkpoints, such as \"momentum\"."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "One of muon_state_layout_values."]
    pub layout: i32,
    #[doc = "The type that it must have. MUON_DTYPE_DEFAULT: any, which for the library's own is muon_param_desc::state_dtype."]
    pub dtype: muon_dtype,
    #[doc = "1 if it accumulates values, 2 if their squares, and 0 if it is no moment."]
    pub power: i32,
    #[doc = "Non-zero if `beta2` is its decay, and zero if `momentum` is."]
    pub decays_by_beta2: i32,
    #[doc = "Its global shape. Only muon_optimizer_get_state_info() fills in this and what follows."]
    pub shape: *const i64,
    #[doc = "The shape of this rank's part."]
    pub local_shape: *const i64,
    #[doc = "What this rank holds of it."]
    pub boxes: *const muon_box,
    #[doc = "The length of `shape`."]
    pub ndim: i32,
    #[doc = "The length of `local_shape`."]
    pub local_ndim: i32,
    #[doc = "The length of `boxes`."]
    pub num_boxes: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_state_info"][::core::mem::size_of::<muon_state_info>() - 72usize];
    ["Alignment of muon_state_info"][::core::mem::align_of::<muon_state_info>() - 8usize];
    ["Offset of field: muon_state_info::struct_size"]
        [::core::mem::offset_of!(muon_state_info, struct_size) - 0usize];
    ["Offset of field: muon_state_info::role"]
        [::core::mem::offset_of!(muon_state_info, role) - 4usize];
    ["Offset of field: muon_state_info::name"]
        [::core::mem::offset_of!(muon_state_info, name) - 8usize];
    ["Offset of field: muon_state_info::layout"]
        [::core::mem::offset_of!(muon_state_info, layout) - 16usize];
    ["Offset of field: muon_state_info::dtype"]
        [::core::mem::offset_of!(muon_state_info, dtype) - 20usize];
    ["Offset of field: muon_state_info::power"]
        [::core::mem::offset_of!(muon_state_info, power) - 24usize];
    ["Offset of field: muon_state_info::decays_by_beta2"]
        [::core::mem::offset_of!(muon_state_info, decays_by_beta2) - 28usize];
    ["Offset of field: muon_state_info::shape"]
        [::core::mem::offset_of!(muon_state_info, shape) - 32usize];
    ["Offset of field: muon_state_info::local_shape"]
        [::core::mem::offset_of!(muon_state_info, local_shape) - 40usize];
    ["Offset of field: muon_state_info::boxes"]
        [::core::mem::offset_of!(muon_state_info, boxes) - 48usize];
    ["Offset of field: muon_state_info::ndim"]
        [::core::mem::offset_of!(muon_state_info, ndim) - 56usize];
    ["Offset of field: muon_state_info::local_ndim"]
        [::core::mem::offset_of!(muon_state_info, local_ndim) - 60usize];
    ["Offset of field: muon_state_info::num_boxes"]
        [::core::mem::offset_of!(muon_state_info, num_boxes) - 64usize];
    ["Offset of field: muon_state_info::reserved"]
        [::core::mem::offset_of!(muon_state_info, reserved) - 68usize];
};
#[doc = "Describes a call of muon_orthogonalize(). The tensors' `param` and `role` are not used."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_orthogonalize_desc {
    #[doc = "`sizeof(muon_orthogonalize_desc)`."]
    pub struct_size: u32,
    #[doc = "As in muon_optimizer_desc."]
    pub precision: muon_dtype,
    #[doc = "`[batch..., rows, columns]`; its shape is required."]
    pub input: *const muon_tensor,
    #[doc = "The same shape: the input itself, or apart from it."]
    pub output: *const muon_tensor,
    #[doc = "Only the Newton-Schulz options count, and not `balance_rows` or `renormalize`. NULL: the defaults."]
    pub group: *const muon_group_desc,
    #[doc = "On CUDA: the `cudaStream_t` to order the work on."]
    pub stream: *mut ::core::ffi::c_void,
    #[doc = "Optional: the caller's scratch on the mesh's device, aligned to 256 bytes, and borrowed until the work is done. See muon_orthogonalize_workspace_bytes(). Since 1.1."]
    pub workspace: *mut ::core::ffi::c_void,
    #[doc = "The length of `workspace`. Since 1.1."]
    pub workspace_bytes: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_orthogonalize_desc"]
        [::core::mem::size_of::<muon_orthogonalize_desc>() - 56usize];
    ["Alignment of muon_orthogonalize_desc"]
        [::core::mem::align_of::<muon_orthogonalize_desc>() - 8usize];
    ["Offset of field: muon_orthogonalize_desc::struct_size"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, struct_size) - 0usize];
    ["Offset of field: muon_orthogonalize_desc::precision"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, precision) - 4usize];
    ["Offset of field: muon_orthogonalize_desc::input"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, input) - 8usize];
    ["Offset of field: muon_orthogonalize_desc::output"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, output) - 16usize];
    ["Offset of field: muon_orthogonalize_desc::group"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, group) - 24usize];
    ["Offset of field: muon_orthogonalize_desc::stream"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, stream) - 32usize];
    ["Offset of field: muon_orthogonalize_desc::workspace"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, workspace) - 40usize];
    ["Offset of field: muon_orthogonalize_desc::workspace_bytes"]
        [::core::mem::offset_of!(muon_orthogonalize_desc, workspace_bytes) - 48usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_optimizer {
    _unused: [u8; 0],
}
#[doc = "Costliest first, each to the least-loaded rank."]
pub const MUON_OWNERS_BALANCED: muon_owner_policy_values = 0;
#[doc = "Costliest first, to each rank in turn."]
pub const MUON_OWNERS_ROUND_ROBIN: muon_owner_policy_values = 1;
#[doc = "How owners are chosen. A matrix that only one rank holds always stays there."]
pub type muon_owner_policy_values = i32;
#[doc = "Describes a bucket by names alone, so it can be written before the model is parallelised. If any is given, each parameter with matrices must match exactly one, and any other at most one. Parameters that resolve to different meshes form separate buckets."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_bucket_desc {
    #[doc = "`sizeof(muon_bucket_desc)`."]
    pub struct_size: u32,
    #[doc = "The length of `patterns`, and of `owners`."]
    pub num_patterns: i32,
    #[doc = "For messages and the plan. Optional."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "Case-sensitive globs (`*`, `?`, `[a-z]`, `[!a-z]`) of names."]
    pub patterns: *const *const ::core::ffi::c_char,
    #[doc = "Optional: for each pattern, its parameters' owner within the bucket's mesh, or -1."]
    pub owners: *const i32,
    #[doc = "The bucket's mesh, among each parameter's axes."]
    pub axis_names: *const *const ::core::ffi::c_char,
    #[doc = "The length of `axis_names`. 0: the parameter's own mesh."]
    pub num_axes: i32,
    #[doc = "One of muon_owner_policy_values."]
    pub owner_policy: i32,
    #[doc = "Split it so that a rank owns about this much of each. 0: don't."]
    pub max_bytes: i64,
    #[doc = "The strategy to request."]
    pub strategy: muon_strategy,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_bucket_desc"][::core::mem::size_of::<muon_bucket_desc>() - 64usize];
    ["Alignment of muon_bucket_desc"][::core::mem::align_of::<muon_bucket_desc>() - 8usize];
    ["Offset of field: muon_bucket_desc::struct_size"]
        [::core::mem::offset_of!(muon_bucket_desc, struct_size) - 0usize];
    ["Offset of field: muon_bucket_desc::num_patterns"]
        [::core::mem::offset_of!(muon_bucket_desc, num_patterns) - 4usize];
    ["Offset of field: muon_bucket_desc::name"]
        [::core::mem::offset_of!(muon_bucket_desc, name) - 8usize];
    ["Offset of field: muon_bucket_desc::patterns"]
        [::core::mem::offset_of!(muon_bucket_desc, patterns) - 16usize];
    ["Offset of field: muon_bucket_desc::owners"]
        [::core::mem::offset_of!(muon_bucket_desc, owners) - 24usize];
    ["Offset of field: muon_bucket_desc::axis_names"]
        [::core::mem::offset_of!(muon_bucket_desc, axis_names) - 32usize];
    ["Offset of field: muon_bucket_desc::num_axes"]
        [::core::mem::offset_of!(muon_bucket_desc, num_axes) - 40usize];
    ["Offset of field: muon_bucket_desc::owner_policy"]
        [::core::mem::offset_of!(muon_bucket_desc, owner_policy) - 44usize];
    ["Offset of field: muon_bucket_desc::max_bytes"]
        [::core::mem::offset_of!(muon_bucket_desc, max_bytes) - 48usize];
    ["Offset of field: muon_bucket_desc::strategy"]
        [::core::mem::offset_of!(muon_bucket_desc, strategy) - 56usize];
    ["Offset of field: muon_bucket_desc::reserved"]
        [::core::mem::offset_of!(muon_bucket_desc, reserved) - 60usize];
};
#[doc = "The caller calls muon_optimizer_set_workspace()."]
pub const MUON_OPTIMIZER_CALLER_WORKSPACE: muon_optimizer_flags = 1;
#[doc = "Never choose kernels by timing them."]
pub const MUON_OPTIMIZER_DETERMINISTIC: muon_optimizer_flags = 2;
#[doc = "Bits of muon_optimizer_desc::flags."]
pub type muon_optimizer_flags = i32;
#[doc = "Describes an optimizer. Every rank gives the same description."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_optimizer_desc {
    #[doc = "`sizeof(muon_optimizer_desc)`."]
    pub struct_size: u32,
    #[doc = "The length of `params`."]
    pub num_params: i32,
    #[doc = "The length of `groups`."]
    pub num_groups: i32,
    #[doc = "The length of `buckets`."]
    pub num_buckets: i32,
    #[doc = "The parameters, best in the order of the forward pass."]
    pub params: *const muon_param_desc,
    #[doc = "The groups. None: one default group."]
    pub groups: *const muon_group_desc,
    #[doc = "The buckets, in the order they run. None: automatic."]
    pub buckets: *const muon_bucket_desc,
    #[doc = "What a rank owns of an automatic bucket. 0: the default."]
    pub bucket_bytes: i64,
    #[doc = "A cap on each rank's workspace. 0: none."]
    pub max_workspace_bytes: i64,
    #[doc = "Of Newton-Schulz. The default is fp32 on the CPU, fp16 on CUDA."]
    pub precision: muon_dtype,
    #[doc = "For automatic buckets: one of muon_owner_policy_values."]
    pub owner_policy: i32,
    #[doc = "Any of muon_optimizer_flags."]
    pub flags: i32,
    #[doc = "Zero."]
    reserved: i32,
    #[doc = "For MUON_PARAM_STOCHASTIC_ROUNDING. Since 1.1."]
    pub rounding_seed: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_optimizer_desc"][::core::mem::size_of::<muon_optimizer_desc>() - 80usize];
    ["Alignment of muon_optimizer_desc"][::core::mem::align_of::<muon_optimizer_desc>() - 8usize];
    ["Offset of field: muon_optimizer_desc::struct_size"]
        [::core::mem::offset_of!(muon_optimizer_desc, struct_size) - 0usize];
    ["Offset of field: muon_optimizer_desc::num_params"]
        [::core::mem::offset_of!(muon_optimizer_desc, num_params) - 4usize];
    ["Offset of field: muon_optimizer_desc::num_groups"]
        [::core::mem::offset_of!(muon_optimizer_desc, num_groups) - 8usize];
    ["Offset of field: muon_optimizer_desc::num_buckets"]
        [::core::mem::offset_of!(muon_optimizer_desc, num_buckets) - 12usize];
    ["Offset of field: muon_optimizer_desc::params"]
        [::core::mem::offset_of!(muon_optimizer_desc, params) - 16usize];
    ["Offset of field: muon_optimizer_desc::groups"]
        [::core::mem::offset_of!(muon_optimizer_desc, groups) - 24usize];
    ["Offset of field: muon_optimizer_desc::buckets"]
        [::core::mem::offset_of!(muon_optimizer_desc, buckets) - 32usize];
    ["Offset of field: muon_optimizer_desc::bucket_bytes"]
        [::core::mem::offset_of!(muon_optimizer_desc, bucket_bytes) - 40usize];
    ["Offset of field: muon_optimizer_desc::max_workspace_bytes"]
        [::core::mem::offset_of!(muon_optimizer_desc, max_workspace_bytes) - 48usize];
    ["Offset of field: muon_optimizer_desc::precision"]
        [::core::mem::offset_of!(muon_optimizer_desc, precision) - 56usize];
    ["Offset of field: muon_optimizer_desc::owner_policy"]
        [::core::mem::offset_of!(muon_optimizer_desc, owner_policy) - 60usize];
    ["Offset of field: muon_optimizer_desc::flags"]
        [::core::mem::offset_of!(muon_optimizer_desc, flags) - 64usize];
    ["Offset of field: muon_optimizer_desc::reserved"]
        [::core::mem::offset_of!(muon_optimizer_desc, reserved) - 68usize];
    ["Offset of field: muon_optimizer_desc::rounding_seed"]
        [::core::mem::offset_of!(muon_optimizer_desc, rounding_seed) - 72usize];
};
#[doc = "An optimizer's totals."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_optimizer_info {
    #[doc = "`sizeof(muon_optimizer_info)`."]
    pub struct_size: u32,
    #[doc = "Parameters."]
    pub num_params: i32,
    #[doc = "Groups."]
    pub num_groups: i32,
    #[doc = "Buckets."]
    pub num_buckets: i32,
    #[doc = "Matrices."]
    pub num_matrices: i32,
    #[doc = "Ranks of the optimizer's mesh."]
    pub num_ranks: i32,
    #[doc = "This rank, within that mesh."]
    pub rank: i32,
    #[doc = "The precision of Newton-Schulz."]
    pub precision: muon_dtype,
    #[doc = "The workspace that this rank's steps need."]
    pub workspace_bytes: i64,
    #[doc = "This rank's state, whoever allocates it."]
    pub state_bytes: i64,
    #[doc = "A step's Newton-Schulz and transfers, by the plan's cost model. Since 1.1."]
    pub modelled_seconds: f64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_optimizer_info"][::core::mem::size_of::<muon_optimizer_info>() - 56usize];
    ["Alignment of muon_optimizer_info"][::core::mem::align_of::<muon_optimizer_info>() - 8usize];
    ["Offset of field: muon_optimizer_info::struct_size"]
        [::core::mem::offset_of!(muon_optimizer_info, struct_size) - 0usize];
    ["Offset of field: muon_optimizer_info::num_params"]
        [::core::mem::offset_of!(muon_optimizer_info, num_params) - 4usize];
    ["Offset of field: muon_optimizer_info::num_groups"]
        [::core::mem::offset_of!(muon_optimizer_info, num_groups) - 8usize];
    ["Offset of field: muon_optimizer_info::num_buckets"]
        [::core::mem::offset_of!(muon_optimizer_info, num_buckets) - 12usize];
    ["Offset of field: muon_optimizer_info::num_matrices"]
        [::core::mem::offset_of!(muon_optimizer_info, num_matrices) - 16usize];
    ["Offset of field: muon_optimizer_info::num_ranks"]
        [::core::mem::offset_of!(muon_optimizer_info, num_ranks) - 20usize];
    ["Offset of field: muon_optimizer_info::rank"]
        [::core::mem::offset_of!(muon_optimizer_info, rank) - 24usize];
    ["Offset of field: muon_optimizer_info::precision"]
        [::core::mem::offset_of!(muon_optimizer_info, precision) - 28usize];
    ["Offset of field: muon_optimizer_info::workspace_bytes"]
        [::core::mem::offset_of!(muon_optimizer_info, workspace_bytes) - 32usize];
    ["Offset of field: muon_optimizer_info::state_bytes"]
        [::core::mem::offset_of!(muon_optimizer_info, state_bytes) - 40usize];
    ["Offset of field: muon_optimizer_info::modelled_seconds"]
        [::core::mem::offset_of!(muon_optimizer_info, modelled_seconds) - 48usize];
};
#[doc = "A parameter, as this rank sees it."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_param_info {
    #[doc = "`sizeof(muon_param_info)`."]
    pub struct_size: u32,
    #[doc = "The index of its bucket."]
    pub bucket: i32,
    #[doc = "Its name."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "Its global shape."]
    pub shape: *const i64,
    #[doc = "The shape of this rank's shard."]
    pub local_shape: *const i64,
    #[doc = "What this rank holds. For a flat range, in storage order."]
    pub boxes: *const muon_box,
    #[doc = "The elements in those boxes."]
    pub local_elements: i64,
    #[doc = "The length of `shape`."]
    pub ndim: i32,
    #[doc = "The length of `local_shape`: 1 for a flat range."]
    pub local_ndim: i32,
    #[doc = "The length of `boxes`."]
    pub num_boxes: i32,
    #[doc = "The index of its group."]
    pub group: i32,
    #[doc = "The index of its first matrix."]
    pub first_matrix: i32,
    #[doc = "Its matrices: 0 under a rule that has none."]
    pub num_matrices: i32,
    #[doc = "Its state tensors: its algorithm's, and then any master weight. Since 1.1."]
    pub num_states: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_param_info"][::core::mem::size_of::<muon_param_info>() - 80usize];
    ["Alignment of muon_param_info"][::core::mem::align_of::<muon_param_info>() - 8usize];
    ["Offset of field: muon_param_info::struct_size"]
        [::core::mem::offset_of!(muon_param_info, struct_size) - 0usize];
    ["Offset of field: muon_param_info::bucket"]
        [::core::mem::offset_of!(muon_param_info, bucket) - 4usize];
    ["Offset of field: muon_param_info::name"]
        [::core::mem::offset_of!(muon_param_info, name) - 8usize];
    ["Offset of field: muon_param_info::shape"]
        [::core::mem::offset_of!(muon_param_info, shape) - 16usize];
    ["Offset of field: muon_param_info::local_shape"]
        [::core::mem::offset_of!(muon_param_info, local_shape) - 24usize];
    ["Offset of field: muon_param_info::boxes"]
        [::core::mem::offset_of!(muon_param_info, boxes) - 32usize];
    ["Offset of field: muon_param_info::local_elements"]
        [::core::mem::offset_of!(muon_param_info, local_elements) - 40usize];
    ["Offset of field: muon_param_info::ndim"]
        [::core::mem::offset_of!(muon_param_info, ndim) - 48usize];
    ["Offset of field: muon_param_info::local_ndim"]
        [::core::mem::offset_of!(muon_param_info, local_ndim) - 52usize];
    ["Offset of field: muon_param_info::num_boxes"]
        [::core::mem::offset_of!(muon_param_info, num_boxes) - 56usize];
    ["Offset of field: muon_param_info::group"]
        [::core::mem::offset_of!(muon_param_info, group) - 60usize];
    ["Offset of field: muon_param_info::first_matrix"]
        [::core::mem::offset_of!(muon_param_info, first_matrix) - 64usize];
    ["Offset of field: muon_param_info::num_matrices"]
        [::core::mem::offset_of!(muon_param_info, num_matrices) - 68usize];
    ["Offset of field: muon_param_info::num_states"]
        [::core::mem::offset_of!(muon_param_info, num_states) - 72usize];
    ["Offset of field: muon_param_info::reserved"]
        [::core::mem::offset_of!(muon_param_info, reserved) - 76usize];
};
#[doc = "A matrix. Where several ranks orthogonalise it, the owner is the one that serves this rank."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_matrix_info {
    #[doc = "`sizeof(muon_matrix_info)`."]
    pub struct_size: u32,
    #[doc = "The index of its parameter."]
    pub param: i32,
    #[doc = "Its outputs."]
    pub rows: i64,
    #[doc = "Its inputs."]
    pub columns: i64,
    #[doc = "The cost of orthogonalising it once."]
    pub flops: f64,
    #[doc = "The index of its bucket."]
    pub bucket: i32,
    #[doc = "Its strategy."]
    pub strategy: muon_strategy,
    #[doc = "Its owner within the bucket's mesh; -1 if every holder works."]
    pub owner: i32,
    #[doc = "The same rank within the optimizer's mesh."]
    pub owner_rank: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_matrix_info"][::core::mem::size_of::<muon_matrix_info>() - 48usize];
    ["Alignment of muon_matrix_info"][::core::mem::align_of::<muon_matrix_info>() - 8usize];
    ["Offset of field: muon_matrix_info::struct_size"]
        [::core::mem::offset_of!(muon_matrix_info, struct_size) - 0usize];
    ["Offset of field: muon_matrix_info::param"]
        [::core::mem::offset_of!(muon_matrix_info, param) - 4usize];
    ["Offset of field: muon_matrix_info::rows"]
        [::core::mem::offset_of!(muon_matrix_info, rows) - 8usize];
    ["Offset of field: muon_matrix_info::columns"]
        [::core::mem::offset_of!(muon_matrix_info, columns) - 16usize];
    ["Offset of field: muon_matrix_info::flops"]
        [::core::mem::offset_of!(muon_matrix_info, flops) - 24usize];
    ["Offset of field: muon_matrix_info::bucket"]
        [::core::mem::offset_of!(muon_matrix_info, bucket) - 32usize];
    ["Offset of field: muon_matrix_info::strategy"]
        [::core::mem::offset_of!(muon_matrix_info, strategy) - 36usize];
    ["Offset of field: muon_matrix_info::owner"]
        [::core::mem::offset_of!(muon_matrix_info, owner) - 40usize];
    ["Offset of field: muon_matrix_info::owner_rank"]
        [::core::mem::offset_of!(muon_matrix_info, owner_rank) - 44usize];
};
#[doc = "One rank's share of a step. Bytes are the matrix data that it transfers, without the guards' few numbers. A collective is counted as the ring algorithm would move it."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_rank_info {
    #[doc = "`sizeof(muon_rank_info)`."]
    pub struct_size: u32,
    #[doc = "The matrices that it orthogonalises."]
    pub num_matrices: i32,
    #[doc = "Their cost."]
    pub flops: f64,
    #[doc = "What it sends."]
    pub bytes_sent: i64,
    #[doc = "What it receives."]
    pub bytes_received: i64,
    #[doc = "Its workspace."]
    pub workspace_bytes: i64,
    #[doc = "Its state."]
    pub state_bytes: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_rank_info"][::core::mem::size_of::<muon_rank_info>() - 48usize];
    ["Alignment of muon_rank_info"][::core::mem::align_of::<muon_rank_info>() - 8usize];
    ["Offset of field: muon_rank_info::struct_size"]
        [::core::mem::offset_of!(muon_rank_info, struct_size) - 0usize];
    ["Offset of field: muon_rank_info::num_matrices"]
        [::core::mem::offset_of!(muon_rank_info, num_matrices) - 4usize];
    ["Offset of field: muon_rank_info::flops"]
        [::core::mem::offset_of!(muon_rank_info, flops) - 8usize];
    ["Offset of field: muon_rank_info::bytes_sent"]
        [::core::mem::offset_of!(muon_rank_info, bytes_sent) - 16usize];
    ["Offset of field: muon_rank_info::bytes_received"]
        [::core::mem::offset_of!(muon_rank_info, bytes_received) - 24usize];
    ["Offset of field: muon_rank_info::workspace_bytes"]
        [::core::mem::offset_of!(muon_rank_info, workspace_bytes) - 32usize];
    ["Offset of field: muon_rank_info::state_bytes"]
        [::core::mem::offset_of!(muon_rank_info, state_bytes) - 40usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_bucket {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_request {
    _unused: [u8; 0],
}
#[doc = "What a bucket is. Its pointers live as long as the bucket handle."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_bucket_info {
    #[doc = "`sizeof(muon_bucket_info)`."]
    pub struct_size: u32,
    #[doc = "Its place in the order that buckets run."]
    pub index: i32,
    #[doc = "Its name."]
    pub name: *const ::core::ffi::c_char,
    #[doc = "The indices of its parameters."]
    pub params: *const i32,
    #[doc = "Its mesh through this rank, as ranks of the optimizer's mesh."]
    pub ranks: *const i32,
    #[doc = "The length of `params`."]
    pub num_params: i32,
    #[doc = "The length of `ranks`."]
    pub num_ranks: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_bucket_info"][::core::mem::size_of::<muon_bucket_info>() - 40usize];
    ["Alignment of muon_bucket_info"][::core::mem::align_of::<muon_bucket_info>() - 8usize];
    ["Offset of field: muon_bucket_info::struct_size"]
        [::core::mem::offset_of!(muon_bucket_info, struct_size) - 0usize];
    ["Offset of field: muon_bucket_info::index"]
        [::core::mem::offset_of!(muon_bucket_info, index) - 4usize];
    ["Offset of field: muon_bucket_info::name"]
        [::core::mem::offset_of!(muon_bucket_info, name) - 8usize];
    ["Offset of field: muon_bucket_info::params"]
        [::core::mem::offset_of!(muon_bucket_info, params) - 16usize];
    ["Offset of field: muon_bucket_info::ranks"]
        [::core::mem::offset_of!(muon_bucket_info, ranks) - 24usize];
    ["Offset of field: muon_bucket_info::num_params"]
        [::core::mem::offset_of!(muon_bucket_info, num_params) - 32usize];
    ["Offset of field: muon_bucket_info::num_ranks"]
        [::core::mem::offset_of!(muon_bucket_info, num_ranks) - 36usize];
};
#[doc = "The mean over the ranks that take part."]
pub const MUON_REDUCE_MEAN: muon_reduction_values = 0;
#[doc = "Their sum."]
pub const MUON_REDUCE_SUM: muon_reduction_values = 1;
#[doc = "Values of muon_collective_desc::reduction."]
pub type muon_reduction_values = i32;
#[doc = "Describes an unshard or a reduction. All but the tensors and stream are alike on every rank."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_collective_desc {
    #[doc = "`sizeof(muon_collective_desc)`."]
    pub struct_size: u32,
    #[doc = "The length of `tensors`."]
    pub num_tensors: i32,
    #[doc = "Other buckets' tensors, and other roles, are ignored."]
    pub tensors: *const muon_tensor,
    #[doc = "The data-parallel ranks. NULL: each parameter's whole mesh. A full tensor is the smallest block that holds all their shards, so with tensor parallelism it is this rank's slice."]
    pub mesh: *const muon_mesh,
    #[doc = "On CUDA: the `cudaStream_t` to order the work on."]
    pub stream: *mut ::core::ffi::c_void,
    #[doc = "The type on the wire."]
    pub dtype: muon_dtype,
    #[doc = "One of muon_reduction_values."]
    pub reduction: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_collective_desc"][::core::mem::size_of::<muon_collective_desc>() - 40usize];
    ["Alignment of muon_collective_desc"][::core::mem::align_of::<muon_collective_desc>() - 8usize];
    ["Offset of field: muon_collective_desc::struct_size"]
        [::core::mem::offset_of!(muon_collective_desc, struct_size) - 0usize];
    ["Offset of field: muon_collective_desc::num_tensors"]
        [::core::mem::offset_of!(muon_collective_desc, num_tensors) - 4usize];
    ["Offset of field: muon_collective_desc::tensors"]
        [::core::mem::offset_of!(muon_collective_desc, tensors) - 8usize];
    ["Offset of field: muon_collective_desc::mesh"]
        [::core::mem::offset_of!(muon_collective_desc, mesh) - 16usize];
    ["Offset of field: muon_collective_desc::stream"]
        [::core::mem::offset_of!(muon_collective_desc, stream) - 24usize];
    ["Offset of field: muon_collective_desc::dtype"]
        [::core::mem::offset_of!(muon_collective_desc, dtype) - 32usize];
    ["Offset of field: muon_collective_desc::reduction"]
        [::core::mem::offset_of!(muon_collective_desc, reduction) - 36usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_step {
    _unused: [u8; 0],
}
#[doc = "Every rank skips the whole step."]
pub const MUON_NONFINITE_SKIP_STEP: muon_nonfinite_values = 0;
#[doc = "Every rank skips that parameter."]
pub const MUON_NONFINITE_SKIP_PARAM: muon_nonfinite_values = 1;
#[doc = "It is used as it is, and so reaches the weight."]
pub const MUON_NONFINITE_IGNORE: muon_nonfinite_values = 2;
#[doc = "Values of muon_step_desc::nonfinite: what an infinite or NaN gradient does."]
pub type muon_nonfinite_values = i32;
#[doc = "Buckets are handed over one by one with muon_step_submit(), and guarded one by one. Clipping and MUON_NONFINITE_SKIP_STEP need every gradient first, and are refused."]
pub const MUON_STEP_EARLY: muon_step_flags = 1;
#[doc = "On CUDA, on one rank or with NCCL: capture the whole step, transfers included, and replay it."]
pub const MUON_STEP_GRAPH: muon_step_flags = 2;
#[doc = "On CUDA, outside a graph: time the phases. The CPU always does."]
pub const MUON_STEP_TIMED: muon_step_flags = 4;
#[doc = "On CUDA: never replay a graph. With neither this nor MUON_STEP_GRAPH, a step replays graphs wherever that is safe. Since 1.1."]
pub const MUON_STEP_NO_GRAPH: muon_step_flags = 8;
#[doc = "Bits of muon_step_desc::flags."]
pub type muon_step_flags = i32;
#[doc = "Describes a step. All but the tensors and the stream are alike on every rank."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_step_desc {
    #[doc = "`sizeof(muon_step_desc)`."]
    pub struct_size: u32,
    #[doc = "The length of `tensors`."]
    pub num_tensors: i32,
    #[doc = "Weights, gradients and the rest. Empty shards need none."]
    pub tensors: *const muon_tensor,
    #[doc = "Every group, for this step only. NULL: as created."]
    pub groups: *const muon_group_desc,
    #[doc = "The length of `groups`."]
    pub num_groups: i32,
    #[doc = "One of muon_nonfinite_values."]
    pub nonfinite: i32,
    #[doc = "Gradients are divided by this. 0: by 1."]
    pub loss_scale: f64,
    #[doc = "Gradients are scaled down to this global norm. 0: never."]
    pub max_grad_norm: f64,
    #[doc = "On CUDA: the `cudaStream_t` that the step follows, and that then waits for the step. It may be capturing a graph; see muon_optimizer_prepare_graph()."]
    pub stream: *mut ::core::ffi::c_void,
    #[doc = "Any of muon_step_flags."]
    pub flags: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_step_desc"][::core::mem::size_of::<muon_step_desc>() - 64usize];
    ["Alignment of muon_step_desc"][::core::mem::align_of::<muon_step_desc>() - 8usize];
    ["Offset of field: muon_step_desc::struct_size"]
        [::core::mem::offset_of!(muon_step_desc, struct_size) - 0usize];
    ["Offset of field: muon_step_desc::num_tensors"]
        [::core::mem::offset_of!(muon_step_desc, num_tensors) - 4usize];
    ["Offset of field: muon_step_desc::tensors"]
        [::core::mem::offset_of!(muon_step_desc, tensors) - 8usize];
    ["Offset of field: muon_step_desc::groups"]
        [::core::mem::offset_of!(muon_step_desc, groups) - 16usize];
    ["Offset of field: muon_step_desc::num_groups"]
        [::core::mem::offset_of!(muon_step_desc, num_groups) - 24usize];
    ["Offset of field: muon_step_desc::nonfinite"]
        [::core::mem::offset_of!(muon_step_desc, nonfinite) - 28usize];
    ["Offset of field: muon_step_desc::loss_scale"]
        [::core::mem::offset_of!(muon_step_desc, loss_scale) - 32usize];
    ["Offset of field: muon_step_desc::max_grad_norm"]
        [::core::mem::offset_of!(muon_step_desc, max_grad_norm) - 40usize];
    ["Offset of field: muon_step_desc::stream"]
        [::core::mem::offset_of!(muon_step_desc, stream) - 48usize];
    ["Offset of field: muon_step_desc::flags"]
        [::core::mem::offset_of!(muon_step_desc, flags) - 56usize];
    ["Offset of field: muon_step_desc::reserved"]
        [::core::mem::offset_of!(muon_step_desc, reserved) - 60usize];
};
#[doc = "It was updated."]
pub const MUON_OUTCOME_UPDATED: muon_outcome_values = 0;
#[doc = "No rank had its gradient."]
pub const MUON_OUTCOME_NO_GRAD: muon_outcome_values = 1;
#[doc = "Some of its holders had a gradient and some had none."]
pub const MUON_OUTCOME_PARTIAL_GRAD: muon_outcome_values = 2;
#[doc = "Its gradient was not finite."]
pub const MUON_OUTCOME_NONFINITE: muon_outcome_values = 3;
#[doc = "The step was skipped because of another parameter."]
pub const MUON_OUTCOME_SKIPPED: muon_outcome_values = 4;
#[doc = "Its gradient was finite, but its state or its weight might not have stayed so. It alone is skipped, and muon_optimizer_next_warning() gives the cause. Since 1.1."]
pub const MUON_OUTCOME_OVERFLOW: muon_outcome_values = 5;
#[doc = "What a step did with a parameter. It is the same on every rank."]
pub type muon_outcome_values = i32;
#[doc = "What a step did. Times are this rank's; phases overlap, so they need not add up. The name lives until the optimizer is extended or destroyed."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_step_stats {
    #[doc = "`sizeof(muon_step_stats)`."]
    pub struct_size: u32,
    #[doc = "Non-zero if non-finite values left no parameter updated."]
    pub skipped: i32,
    #[doc = "Set by the caller, or NULL: receives one of muon_outcome_values for each parameter."]
    pub outcomes: *mut i32,
    #[doc = "Set by the caller: the length of `outcomes`."]
    pub num_outcomes: i32,
    #[doc = "Parameters updated."]
    pub num_updated: i32,
    #[doc = "Parameters without a gradient."]
    pub num_no_grad: i32,
    #[doc = "Parameters whose gradient only some holders had."]
    pub num_partial_grad: i32,
    #[doc = "Parameters whose gradient was not finite."]
    pub num_nonfinite: i32,
    #[doc = "Exchanges of matrix data that this rank took part in."]
    pub num_exchanges: i32,
    #[doc = "The name of the first with a partial gradient, or NULL."]
    pub first_partial_grad: *const ::core::ffi::c_char,
    #[doc = "The global norm, after the loss scale and before clipping."]
    pub grad_norm: f64,
    #[doc = "Matrix data sent."]
    pub bytes_sent: i64,
    #[doc = "Matrix data received."]
    pub bytes_received: i64,
    #[doc = "From the first operation's start to the last one's end."]
    pub total_seconds: f64,
    #[doc = "Scanning gradients, and agreeing with other ranks."]
    pub guard_seconds: f64,
    #[doc = "Momentum, and copies to and from the wire."]
    pub pack_seconds: f64,
    #[doc = "Communication, waiting for peers included."]
    pub exchange_seconds: f64,
    #[doc = "Newton-Schulz."]
    pub orthogonalize_seconds: f64,
    #[doc = "Weight updates, under every rule."]
    pub update_seconds: f64,
    #[doc = "Parameters skipped with MUON_OUTCOME_OVERFLOW. Since 1.1."]
    pub num_overflow: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_step_stats"][::core::mem::size_of::<muon_step_stats>() - 128usize];
    ["Alignment of muon_step_stats"][::core::mem::align_of::<muon_step_stats>() - 8usize];
    ["Offset of field: muon_step_stats::struct_size"]
        [::core::mem::offset_of!(muon_step_stats, struct_size) - 0usize];
    ["Offset of field: muon_step_stats::skipped"]
        [::core::mem::offset_of!(muon_step_stats, skipped) - 4usize];
    ["Offset of field: muon_step_stats::outcomes"]
        [::core::mem::offset_of!(muon_step_stats, outcomes) - 8usize];
    ["Offset of field: muon_step_stats::num_outcomes"]
        [::core::mem::offset_of!(muon_step_stats, num_outcomes) - 16usize];
    ["Offset of field: muon_step_stats::num_updated"]
        [::core::mem::offset_of!(muon_step_stats, num_updated) - 20usize];
    ["Offset of field: muon_step_stats::num_no_grad"]
        [::core::mem::offset_of!(muon_step_stats, num_no_grad) - 24usize];
    ["Offset of field: muon_step_stats::num_partial_grad"]
        [::core::mem::offset_of!(muon_step_stats, num_partial_grad) - 28usize];
    ["Offset of field: muon_step_stats::num_nonfinite"]
        [::core::mem::offset_of!(muon_step_stats, num_nonfinite) - 32usize];
    ["Offset of field: muon_step_stats::num_exchanges"]
        [::core::mem::offset_of!(muon_step_stats, num_exchanges) - 36usize];
    ["Offset of field: muon_step_stats::first_partial_grad"]
        [::core::mem::offset_of!(muon_step_stats, first_partial_grad) - 40usize];
    ["Offset of field: muon_step_stats::grad_norm"]
        [::core::mem::offset_of!(muon_step_stats, grad_norm) - 48usize];
    ["Offset of field: muon_step_stats::bytes_sent"]
        [::core::mem::offset_of!(muon_step_stats, bytes_sent) - 56usize];
    ["Offset of field: muon_step_stats::bytes_received"]
        [::core::mem::offset_of!(muon_step_stats, bytes_received) - 64usize];
    ["Offset of field: muon_step_stats::total_seconds"]
        [::core::mem::offset_of!(muon_step_stats, total_seconds) - 72usize];
    ["Offset of field: muon_step_stats::guard_seconds"]
        [::core::mem::offset_of!(muon_step_stats, guard_seconds) - 80usize];
    ["Offset of field: muon_step_stats::pack_seconds"]
        [::core::mem::offset_of!(muon_step_stats, pack_seconds) - 88usize];
    ["Offset of field: muon_step_stats::exchange_seconds"]
        [::core::mem::offset_of!(muon_step_stats, exchange_seconds) - 96usize];
    ["Offset of field: muon_step_stats::orthogonalize_seconds"]
        [::core::mem::offset_of!(muon_step_stats, orthogonalize_seconds) - 104usize];
    ["Offset of field: muon_step_stats::update_seconds"]
        [::core::mem::offset_of!(muon_step_stats, update_seconds) - 112usize];
    ["Offset of field: muon_step_stats::num_overflow"]
        [::core::mem::offset_of!(muon_step_stats, num_overflow) - 120usize];
    ["Offset of field: muon_step_stats::reserved"]
        [::core::mem::offset_of!(muon_step_stats, reserved) - 124usize];
};
#[doc = "Save or load the weights as well as the state."]
pub const MUON_CHECKPOINT_WEIGHTS: muon_checkpoint_flags = 1;
#[doc = "Bits of muon_checkpoint_desc::flags."]
pub type muon_checkpoint_flags = i32;
#[doc = "Describes a save or a load."]
#[repr(C)]
#[derive(Debug, Copy, Clone)]
#[non_exhaustive]
pub struct muon_checkpoint_desc {
    #[doc = "`sizeof(muon_checkpoint_desc)`."]
    pub struct_size: u32,
    #[doc = "Any of muon_checkpoint_flags."]
    pub flags: i32,
    #[doc = "The folder, on a file system that all ranks share."]
    pub path: *const ::core::ffi::c_char,
    #[doc = "The weights if asked for, and any state that the caller owns."]
    pub tensors: *const muon_tensor,
    #[doc = "The length of `tensors`. Other roles are ignored."]
    pub num_tensors: i32,
    #[doc = "Zero."]
    reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of muon_checkpoint_desc"][::core::mem::size_of::<muon_checkpoint_desc>() - 32usize];
    ["Alignment of muon_checkpoint_desc"][::core::mem::align_of::<muon_checkpoint_desc>() - 8usize];
    ["Offset of field: muon_checkpoint_desc::struct_size"]
        [::core::mem::offset_of!(muon_checkpoint_desc, struct_size) - 0usize];
    ["Offset of field: muon_checkpoint_desc::flags"]
        [::core::mem::offset_of!(muon_checkpoint_desc, flags) - 4usize];
    ["Offset of field: muon_checkpoint_desc::path"]
        [::core::mem::offset_of!(muon_checkpoint_desc, path) - 8usize];
    ["Offset of field: muon_checkpoint_desc::tensors"]
        [::core::mem::offset_of!(muon_checkpoint_desc, tensors) - 16usize];
    ["Offset of field: muon_checkpoint_desc::num_tensors"]
        [::core::mem::offset_of!(muon_checkpoint_desc, num_tensors) - 24usize];
    ["Offset of field: muon_checkpoint_desc::reserved"]
        [::core::mem::offset_of!(muon_checkpoint_desc, reserved) - 28usize];
};
functions! {
    #[doc = "Fills `size` bytes of `tensor` with the defaults: an fp32 weight of parameter 0."]
    pub fn muon_tensor_init(tensor: *mut muon_tensor, size: usize) -> muon_status;
    #[doc = "The library's version, as major * 1000000 + minor * 1000 + patch."]
    pub fn muon_version() -> i32;
    #[doc = "The name of a status, such as \"MUON_ERROR_TIMEOUT\". The string is static."]
    pub fn muon_status_name(status: muon_status) -> *const ::core::ffi::c_char;
    #[doc = "The message of this thread's latest failed call, valid until its next one. Never NULL."]
    pub fn muon_last_error() -> *const ::core::ffi::c_char;
    #[doc = "Describes the devices, transports and kernels found, and why any is missing. Opens the plugins.\n\n`json`: Receives JSON that is valid until this thread calls the function again."]
    pub fn muon_library_info_json(json: *mut *const ::core::ffi::c_char) -> muon_status;
    #[doc = "Fills `size` bytes of `callbacks` with the defaults."]
    pub fn muon_callbacks_init(callbacks: *mut muon_callbacks, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_mesh_desc_init(desc: *mut muon_mesh_desc, size: usize) -> muon_status;
    #[doc = "Creates this rank's mesh, which the caller owns; a NULL `desc` gives the defaults. Collective and blocking. Input that keeps this rank from reaching the others shows there only as a timeout."]
    pub fn muon_mesh_create(desc: *const muon_mesh_desc, mesh: *mut *mut muon_mesh) -> muon_status;
    #[doc = "Creates all the ranks of a mesh in this process. Each is then driven by its own thread.\n\n`desc`: The mesh; `rank` is not used.\n\n`meshes`: Receives the meshes in rank order. The caller owns each.\n\n`count`: The length of `meshes`: the product of the axis sizes."]
    pub fn muon_mesh_create_threads(
        desc: *const muon_mesh_desc,
        meshes: *mut *mut muon_mesh,
        count: i32,
    ) -> muon_status;
    #[doc = "Writes MUON_NCCL_ID_BYTES to `id`, for one rank to share with the others."]
    pub fn muon_nccl_unique_id(id: *mut ::core::ffi::c_void, size: usize) -> muon_status;
    #[doc = "Gives the caller the sub-mesh through this rank along the named axes, in that order. Local."]
    pub fn muon_mesh_select(
        mesh: *const muon_mesh,
        axis_names: *const *const ::core::ffi::c_char,
        num_axes: i32,
        result: *mut *mut muon_mesh,
    ) -> muon_status;
    #[doc = "The same ranks, with the named axes merged row-major into one axis called `name`, which stands where the first of them stood. Local. The caller owns the result."]
    pub fn muon_mesh_flatten(
        mesh: *const muon_mesh,
        axis_names: *const *const ::core::ffi::c_char,
        num_axes: i32,
        name: *const ::core::ffi::c_char,
        result: *mut *mut muon_mesh,
    ) -> muon_status;
    #[doc = "The same ranks on other axes, such as an expert mesh beside a dense one. Local. The caller owns the result.\n\n`mesh`: The mesh whose ranks are rearranged.\n\n`axis_names`: The new axes' names.\n\n`axis_sizes`: Their sizes, whose product is the size of `mesh`.\n\n`axis_bandwidths`: As in muon_mesh_desc. NULL or 0: the lowest given for `mesh`, if any.\n\n`num_axes`: The number of new axes.\n\n`ranks`: For each new rank, its number in `mesh`. NULL keeps the order.\n\n`result`: Receives the new mesh."]
    pub fn muon_mesh_reshape(
        mesh: *const muon_mesh,
        axis_names: *const *const ::core::ffi::c_char,
        axis_sizes: *const i32,
        axis_bandwidths: *const f64,
        num_axes: i32,
        ranks: *const i32,
        result: *mut *mut muon_mesh,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_mesh_info_init(info: *mut muon_mesh_info, size: usize) -> muon_status;
    #[doc = "Describes a mesh. Local."]
    pub fn muon_mesh_get_info(mesh: *const muon_mesh, info: *mut muon_mesh_info) -> muon_status;
    #[doc = "Sets the CPU threads of later work on this mesh and its relatives; 0 is the default. Local."]
    pub fn muon_mesh_set_num_threads(mesh: *mut muon_mesh, num_threads: i32) -> muon_status;
    #[doc = "Ends communication in good order, once all steps are done. Collective over the mesh first created, and blocking. Optional, except that it is what ends an MPI that MUON_TRANSPORT_MPI_WORLD started."]
    pub fn muon_mesh_shutdown(mesh: *mut muon_mesh) -> muon_status;
    #[doc = "Ends communication now. Blocked and later calls on this mesh, its relatives and their optimizers fail. Local, never blocks on a peer, and meant to be called from another thread."]
    pub fn muon_mesh_abort(mesh: *mut muon_mesh) -> muon_status;
    #[doc = "Releases the handle. Local."]
    pub fn muon_mesh_destroy(mesh: *mut muon_mesh);
    #[doc = "Fills `size` bytes of `placement` with the default: replicate."]
    pub fn muon_placement_init(placement: *mut muon_placement, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `box` with zeros, and sets its size."]
    pub fn muon_box_init(box_: *mut muon_box, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `view` with the default: `[out, in...]`, one matrix."]
    pub fn muon_view_init(view: *mut muon_view, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `attention` with zeros, and sets its size."]
    pub fn muon_attention_init(attention: *mut muon_attention, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_param_desc_init(desc: *mut muon_param_desc, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults: Muon with lr 0.02, no decay, Nesterov EMA at 0.95, eps 0, five Jordan steps, and MUON_SCALE_SHAPE times 1. `beta2` is 0.999, `variance_eps` 1e-8 and `fraction` 0.25."]
    pub fn muon_group_desc_init(desc: *mut muon_group_desc, size: usize) -> muon_status;
    #[doc = "Like muon_group_desc_init(), with the options of one of muon_preset_values. `lr` is 0.001 up to MUON_PRESET_ADAMW, and for most later presets that library's default."]
    pub fn muon_group_desc_init_preset(
        desc: *mut muon_group_desc,
        size: usize,
        preset: i32,
    ) -> muon_status;
    #[doc = "Gives the rows of one of muon_table_values, for a host that runs Newton-Schulz itself. MUON_TABLE_POLAR_SWITCH has none, and is refused. Since 1.1.\n\n`desc`: Its `table`, `coefficients`, `ns_steps`, `safety_factor` and `norm_factor` count.\n\n`coefficients`: Receives a, b and c for each of its `ns_steps` steps.\n\n`count`: The length of `coefficients`: three times `ns_steps`."]
    pub fn muon_group_get_coefficients(
        desc: *const muon_group_desc,
        coefficients: *mut f64,
        count: i32,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size. Since 1.1."]
    pub fn muon_algorithm_info_init(info: *mut muon_algorithm_info, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size. Since 1.1."]
    pub fn muon_state_info_init(info: *mut muon_state_info, size: usize) -> muon_status;
    #[doc = "Reads one of muon_algorithm_values. Since 1.1."]
    pub fn muon_algorithm_get_info(algorithm: i32, info: *mut muon_algorithm_info) -> muon_status;
    #[doc = "Reads an algorithm's state tensor number `index`. Since 1.1."]
    pub fn muon_algorithm_get_state_info(
        algorithm: i32,
        index: i32,
        info: *mut muon_state_info,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_orthogonalize_desc_init(
        desc: *mut muon_orthogonalize_desc,
        size: usize,
    ) -> muon_status;
    #[doc = "Orthogonalises a batch of matrices. Local. Blocks on the CPU; on CUDA it only queues the work.\n\n`mesh`: Gives the device, and keeps plans for later calls. NULL: the CPU, keeping nothing.\n\n`desc`: The matrices and options."]
    pub fn muon_orthogonalize(
        mesh: *mut muon_mesh,
        desc: *const muon_orthogonalize_desc,
    ) -> muon_status;
    #[doc = "How much scratch muon_orthogonalize() needs. Local. The tensors' data may be NULL. Since 1.1.\n\n`mesh`: Gives the device, and may be plan-only. NULL: the CPU.\n\n`desc`: The matrices and options.\n\n`bytes`: Receives the size."]
    pub fn muon_orthogonalize_workspace_bytes(
        mesh: *const muon_mesh,
        desc: *const muon_orthogonalize_desc,
        bytes: *mut i64,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_bucket_desc_init(desc: *mut muon_bucket_desc, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_optimizer_desc_init(desc: *mut muon_optimizer_desc, size: usize) -> muon_status;
    #[doc = "Plans an optimizer and allocates its state and workspace. Collective over `mesh`, which may be a sub-mesh such as one pipeline stage, or NULL for one CPU rank. Blocking. The caller owns it."]
    pub fn muon_optimizer_create(
        mesh: *mut muon_mesh,
        desc: *const muon_optimizer_desc,
        optimizer: *mut *mut muon_optimizer,
    ) -> muon_status;
    #[doc = "Appends the parameters, groups and buckets of `desc`, whose other fields are not used, and plans again. Group indices count the old groups first. The state is kept; bucket handles, strings read from the plan and a caller's workspace must be obtained or set again. Collective and blocking."]
    pub fn muon_optimizer_extend(
        optimizer: *mut muon_optimizer,
        desc: *const muon_optimizer_desc,
    ) -> muon_status;
    #[doc = "Lends the workspace, aligned to 256 bytes, until another is set. Local; between steps."]
    pub fn muon_optimizer_set_workspace(
        optimizer: *mut muon_optimizer,
        workspace: *mut ::core::ffi::c_void,
        bytes: i64,
    ) -> muon_status;
    #[doc = "Points `tensor` at state that the library allocated, which is dense and lives as long as the optimizer. Offloaded state is in host memory. The caller may read or write it between steps. An empty shard gives NULL, and a parameter with MUON_PARAM_CALLER_STATE is refused. Local."]
    pub fn muon_optimizer_get_state(
        optimizer: *mut muon_optimizer,
        param: i32,
        role: muon_role,
        tensor: *mut muon_tensor,
    ) -> muon_status;
    #[doc = "Reads how often each parameter has been updated. Local; between steps; blocks on the device."]
    pub fn muon_optimizer_get_step_counts(
        optimizer: *mut muon_optimizer,
        counts: *mut i64,
        num_params: i32,
    ) -> muon_status;
    #[doc = "Sets those counts, alike on every rank. Local; between steps; blocks on the device."]
    pub fn muon_optimizer_set_step_counts(
        optimizer: *mut muon_optimizer,
        counts: *const i64,
        num_params: i32,
    ) -> muon_status;
    #[doc = "Takes the oldest warning that has not been taken: of options or state that cannot work, of steps that are skipped again and again, or of updates that a 16-bit weight rounds away. Each also goes to the log, and the latest 64 are kept. Local. It never waits for a step, so on CUDA a step's warnings come once it has run; those of the caller's graph, after muon_optimizer_prepare_graph(). Since 1.1.\n\n`optimizer`: The optimizer.\n\n`message`: Receives NULL if there is none, or text that is valid until the next such call."]
    pub fn muon_optimizer_next_warning(
        optimizer: *mut muon_optimizer,
        message: *mut *const ::core::ffi::c_char,
    ) -> muon_status;
    #[doc = "Releases the handle. Local."]
    pub fn muon_optimizer_destroy(optimizer: *mut muon_optimizer);
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_optimizer_info_init(info: *mut muon_optimizer_info, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_param_info_init(info: *mut muon_param_info, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_matrix_info_init(info: *mut muon_matrix_info, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_rank_info_init(info: *mut muon_rank_info, size: usize) -> muon_status;
    #[doc = "Reads the totals."]
    pub fn muon_optimizer_get_info(
        optimizer: *const muon_optimizer,
        info: *mut muon_optimizer_info,
    ) -> muon_status;
    #[doc = "Reads one parameter."]
    pub fn muon_optimizer_get_param_info(
        optimizer: *const muon_optimizer,
        param: i32,
        info: *mut muon_param_info,
    ) -> muon_status;
    #[doc = "Reads a parameter's state tensor number `index`. Since 1.1."]
    pub fn muon_optimizer_get_state_info(
        optimizer: *const muon_optimizer,
        param: i32,
        index: i32,
        info: *mut muon_state_info,
    ) -> muon_status;
    #[doc = "Reads one matrix."]
    pub fn muon_optimizer_get_matrix_info(
        optimizer: *const muon_optimizer,
        matrix: i32,
        info: *mut muon_matrix_info,
    ) -> muon_status;
    #[doc = "Reads the share of any rank of the optimizer's mesh."]
    pub fn muon_optimizer_get_rank_info(
        optimizer: *const muon_optimizer,
        rank: i32,
        info: *mut muon_rank_info,
    ) -> muon_status;
    #[doc = "Reads the whole plan: parameters, matrices, buckets and ranks. Later versions may add keys."]
    pub fn muon_optimizer_get_plan_json(
        optimizer: *const muon_optimizer,
        json: *mut *const ::core::ffi::c_char,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `info` with zeros, and sets its size."]
    pub fn muon_bucket_info_init(info: *mut muon_bucket_info, size: usize) -> muon_status;
    #[doc = "Gives a new handle to bucket `index`. Local. The caller owns it."]
    pub fn muon_optimizer_get_bucket(
        optimizer: *mut muon_optimizer,
        index: i32,
        bucket: *mut *mut muon_bucket,
    ) -> muon_status;
    #[doc = "Describes a bucket. Local."]
    pub fn muon_bucket_get_info(
        bucket: *const muon_bucket,
        info: *mut muon_bucket_info,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_collective_desc_init(desc: *mut muon_collective_desc, size: usize) -> muon_status;
    #[doc = "Starts filling each MUON_ROLE_FULL_WEIGHT from the ranks' MUON_ROLE_WEIGHT: an all-gather if it is sharded, a broadcast if owned, a copy if replicated. Collective over the optimizer's mesh. Only a bucket's first such call blocks. The caller owns the request. Explicit boxes must give each shard equally many replicas."]
    pub fn muon_bucket_unshard(
        bucket: *mut muon_bucket,
        desc: *const muon_collective_desc,
        request: *mut *mut muon_request,
    ) -> muon_status;
    #[doc = "Starts filling each MUON_ROLE_GRAD from the ranks' MUON_ROLE_FULL_GRAD: a reduce-scatter if it is sharded, a reduction if owned, an all-reduce if replicated. Otherwise as muon_bucket_unshard()."]
    pub fn muon_bucket_reduce(
        bucket: *mut muon_bucket,
        desc: *const muon_collective_desc,
        request: *mut *mut muon_request,
    ) -> muon_status;
    #[doc = "Waits up to `timeout_ms` (0: not at all), then sets `done`. If done, returns its result."]
    pub fn muon_request_query(
        request: *mut muon_request,
        timeout_ms: i64,
        done: *mut i32,
    ) -> muon_status;
    #[doc = "Blocks until the request is done, and returns its result."]
    pub fn muon_request_wait(request: *mut muon_request) -> muon_status;
    #[doc = "Releases the handle. An unfinished request is treated as in muon_step_destroy()."]
    pub fn muon_request_destroy(request: *mut muon_request);
    #[doc = "Releases the handle. Local."]
    pub fn muon_bucket_destroy(bucket: *mut muon_bucket);
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_step_desc_init(desc: *mut muon_step_desc, size: usize) -> muon_status;
    #[doc = "Fills `size` bytes of `stats` with zeros, and sets its size."]
    pub fn muon_step_stats_init(stats: *mut muon_step_stats, size: usize) -> muon_status;
    #[doc = "Takes a whole step. Collective. It blocks until the step is done, except on CUDA when `stats` is NULL: then it only queues the work, and another rank's bad input is reported by a later call."]
    pub fn muon_optimizer_step(
        optimizer: *mut muon_optimizer,
        desc: *const muon_step_desc,
        stats: *mut muon_step_stats,
    ) -> muon_status;
    #[doc = "Starts a step and returns. Collective. On the CPU the step before must be done. With several ranks, bad input is reported when the step is done, so that all ranks learn of it together. The caller owns the step."]
    pub fn muon_step_begin(
        optimizer: *mut muon_optimizer,
        desc: *const muon_step_desc,
        step: *mut *mut muon_step,
    ) -> muon_status;
    #[doc = "Hands a bucket to a MUON_STEP_EARLY step, once its gradients are ready. Never blocks. Every rank hands over every bucket, in any order; each runs once all before it are in. Tensors of other buckets are ignored. Bad input skips this bucket on every rank, and is reported when the step is done."]
    pub fn muon_step_submit(
        step: *mut muon_step,
        bucket: *const muon_bucket,
        tensors: *const muon_tensor,
        num_tensors: i32,
    ) -> muon_status;
    #[doc = "Waits up to `timeout_ms` (0: not at all), then sets `done`. If done, returns its result."]
    pub fn muon_step_query(step: *mut muon_step, timeout_ms: i64, done: *mut i32) -> muon_status;
    #[doc = "Blocks until the step is done, and returns its result. Every bucket must be in."]
    pub fn muon_step_wait(step: *mut muon_step) -> muon_status;
    #[doc = "Waits as muon_step_wait() does, then reads what the step did."]
    pub fn muon_step_get_stats(step: *mut muon_step, stats: *mut muon_step_stats) -> muon_status;
    #[doc = "Releases the handle. A step that is queued whole on CUDA goes on. On one CPU rank it is finished first. Any other unfinished step is aborted, which fails the optimizer. On the CPU, nothing touches the caller's tensors after this returns."]
    pub fn muon_step_destroy(step: *mut muon_step);
    #[doc = "For a step inside the caller's CUDA graph. Call it before the capture, to prepare the step, and before a replay, to give that replay new hyperparameters or pointers. Strides and Newton-Schulz options must stay as captured. It queues a copy on `desc->stream`, which is not capturing. Local."]
    pub fn muon_optimizer_prepare_graph(
        optimizer: *mut muon_optimizer,
        desc: *const muon_step_desc,
    ) -> muon_status;
    #[doc = "Fills `size` bytes of `desc` with the defaults."]
    pub fn muon_checkpoint_desc_init(desc: *mut muon_checkpoint_desc, size: usize) -> muon_status;
    #[doc = "Saves the state, replacing the folder's checkpoint atomically and durably. Collective and blocking; between steps. On CUDA it first waits for the device."]
    pub fn muon_optimizer_save(
        optimizer: *mut muon_optimizer,
        desc: *const muon_checkpoint_desc,
    ) -> muon_status;
    #[doc = "Loads the state by parameter name, whatever mesh saved it. A failure on any rank leaves all as they were. Collective and blocking; between steps. On CUDA it first waits for the device."]
    pub fn muon_optimizer_load(
        optimizer: *mut muon_optimizer,
        desc: *const muon_checkpoint_desc,
    ) -> muon_status;
}
