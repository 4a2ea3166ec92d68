use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use crate::error::check;
use crate::ffi::{self, Arena, Init};
use crate::transport::{self, Logger};
use crate::{sys, Axis, Device, Error, LogLevel, Mesh, Result, Transport};

/// What one rank creates and shares with the others, to start NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NcclId(pub [u8; sys::MUON_NCCL_ID_BYTES as usize]);

impl NcclId {
    /// Asks NCCL for a new id.
    pub fn new() -> Result<Self> {
        ffi::load()?;
        let mut bytes = [0; sys::MUON_NCCL_ID_BYTES as usize];
        // SAFETY: the function writes within the size given.
        check(unsafe { sys::muon_nccl_unique_id(bytes.as_mut_ptr().cast(), bytes.len()) })?;
        Ok(Self(bytes))
    }
}

/// Describes a [`Mesh`]. The `build` method that ends it chooses the transport, and is collective.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MeshBuilder {
    axes: Vec<Axis>,
    device: Device,
    device_index: Option<usize>,
    num_threads: usize,
    timeout: Option<Duration>,
    flops_per_second: f64,
    ranks_per_node: usize,
    intra_node_bandwidth: f64,
    inter_node_bandwidth: f64,
    latency: Duration,
    communication_sms: usize,
    logger: Option<Arc<Logger>>,
}

impl MeshBuilder {
    /// Adds an axis. The last one changes fastest from rank to rank.
    pub fn axis(self, name: impl Into<String>, size: usize) -> Self {
        self.axes([Axis::new(name, size)])
    }

    /// Adds axes, which may have bandwidths or an inferred size.
    pub fn axes(mut self, axes: impl IntoIterator<Item = Axis>) -> Self {
        self.axes.extend(axes);
        self
    }

    setters! {
        /// The device, or on a plan-only mesh the one to model. The default is the CPU.
        device(device: Device) = device;
        /// Which GPU. The default is the calling thread's current one.
        device_index(index: usize) = Some(index);
        /// CPU threads for each rank. The default is its share of the cores.
        num_threads(count: usize) = count;
        /// How long to wait for a peer. The default is ten minutes.
        timeout(timeout: Duration) = Some(timeout);
        /// A rank's flop/s, for planning.
        flops_per_second(flops_per_second: f64) = flops_per_second;
        /// Each this many consecutive ranks share a node, for planning. By default the ranks of one
        /// host do; on a plan-only mesh, 8 GPUs or all the CPU ranks.
        ranks_per_node(count: usize) = count;
        /// The bytes per second that a rank can send within its node, for planning.
        intra_node_bandwidth(bytes_per_second: f64) = bytes_per_second;
        /// The bytes per second that a rank can send to other nodes, for planning.
        inter_node_bandwidth(bytes_per_second: f64) = bytes_per_second;
        /// What a message costs beside its bytes, for planning. Zero is the device's default.
        latency(latency: Duration) = latency;
        /// The most SMs that NCCL may take from a GPU.
        communication_sms(count: usize) = count;
    }

    /// Receives log lines of every level, from any thread. It must not call this crate.
    pub fn log(mut self, log: impl Fn(LogLevel, &str) + Send + Sync + 'static) -> Self {
        self.logger = Some(Arc::new(Logger(Box::new(log))));
        self
    }

    /// A mesh of one rank.
    pub fn build(&self) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_THREADS, 0, |_| Ok(()))
    }

    /// All the ranks of a mesh in this process, in rank order. Each is then driven by its own thread.
    pub fn build_threads(&self) -> Result<Vec<Mesh>> {
        let mut sizes = self.axes.iter().map(|axis| axis.size);
        let count = sizes.try_fold(1usize, |count, size| count.checked_mul(size?));
        let limit = sys::MUON_MAX_RANKS as usize;
        let count = count.filter(|&count| count <= limit).ok_or_else(|| {
            Error::invalid(format!(
                "a mesh of threads needs explicit sizes, for at most {limit} ranks"
            ))
        })?;
        let mut arena = Arena::default();
        let desc = self.describe(&mut arena)?;
        let mut handles = vec![ptr::null_mut(); count];
        // SAFETY: the arena keeps the description alive, and there is room for `count` handles.
        check(unsafe {
            sys::muon_mesh_create_threads(&desc, handles.as_mut_ptr(), ffi::int(count))
        })?;
        // SAFETY: each handle is new.
        let adopt = |handle| unsafe { Mesh::adopt(handle, self.logger.clone()) };
        let meshes: Vec<Result<Mesh>> = handles.into_iter().map(adopt).collect();
        meshes.into_iter().collect()
    }

    /// A mesh with no device and no transport, on which optimizers can be planned but not stepped.
    pub fn build_plan_only(&self, rank: usize) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_PLAN_ONLY, rank, |_| Ok(()))
    }

    /// A mesh over `MPI_COMM_WORLD`, which needs the MPI plugin but not rsmpi. MPI is started if
    /// need be, and then ended by [`Mesh::shutdown`].
    pub fn build_mpi_world(&self) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_MPI_WORLD, 0, |_| Ok(()))
    }

    /// A mesh over a duplicate of a communicator from any MPI binding. MPI must have been started
    /// with at least `MPI_THREAD_SERIALIZED`.
    ///
    /// # Safety
    ///
    /// `communicator` is what `MPI_Comm_c2f` gives for a communicator that outlives this call.
    pub unsafe fn build_mpi_comm(&self, communicator: i32) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_MPI, 0, |desc| {
            desc.mpi_comm = communicator;
            Ok(())
        })
    }

    /// As [`build_mpi_comm`](Self::build_mpi_comm), for an rsmpi communicator.
    #[cfg(feature = "rsmpi")]
    pub fn build_rsmpi(&self, communicator: &impl mpi::topology::Communicator) -> Result<Mesh> {
        // SAFETY: the communicator is borrowed until the library has duplicated it.
        unsafe { self.build_mpi_comm(mpi::ffi::RSMPI_Comm_c2f(communicator.as_raw())) }
    }

    /// A mesh over a new NCCL communicator. The device must be [`Device::Cuda`].
    pub fn build_nccl(&self, rank: usize, id: &NcclId) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_NCCL, rank, |desc| {
            desc.nccl_id = id.0.as_ptr().cast();
            Ok(())
        })
    }

    /// A mesh over the ranks of an existing NCCL communicator.
    ///
    /// # Safety
    ///
    /// `communicator` is an `ncclComm_t` that outlives this call, and that nothing else uses in it.
    pub unsafe fn build_nccl_comm(&self, communicator: *mut c_void) -> Result<Mesh> {
        self.create(sys::MUON_TRANSPORT_NCCL, 0, |desc| {
            desc.nccl_comm = communicator;
            Ok(())
        })
    }

    /// A mesh over the host's own communication, which is dropped with the mesh's last user.
    pub fn build_with_transport(&self, rank: usize, transport: impl Transport) -> Result<Mesh> {
        let mut callbacks = None;
        self.create(sys::MUON_TRANSPORT_CALLBACK, rank, |desc| {
            desc.callbacks = callbacks.insert(transport::callbacks(transport)?);
            Ok(())
        })
    }

    fn create(
        &self,
        transport: sys::muon_transport,
        rank: usize,
        finish: impl FnOnce(&mut sys::muon_mesh_desc) -> Result<()>,
    ) -> Result<Mesh> {
        let mut arena = Arena::default();
        let mut desc = self.describe(&mut arena)?;
        (desc.transport, desc.rank) = (transport, ffi::int(rank));
        finish(&mut desc)?;
        let mut handle = ptr::null_mut();
        // SAFETY: what the description points to outlives the call, and the handle is new.
        unsafe {
            check(sys::muon_mesh_create(&desc, &mut handle))?;
            Mesh::adopt(handle, self.logger.clone())
        }
    }

    fn describe(&self, arena: &mut Arena) -> Result<sys::muon_mesh_desc> {
        let mut desc = sys::muon_mesh_desc::init()?;
        desc.num_axes = ffi::int(self.axes.len());
        (desc.axis_names, desc.axis_sizes, desc.axis_bandwidths) =
            Axis::describe(&self.axes, arena)?;
        desc.device = self.device.to_raw();
        desc.device_index = self.device_index.map_or(-1, ffi::int);
        desc.num_threads = ffi::int(self.num_threads);
        desc.timeout_ms = self
            .timeout
            .map_or(0, |timeout| ffi::milliseconds(timeout).max(1));
        desc.flops_per_second = self.flops_per_second;
        desc.ranks_per_node = ffi::int(self.ranks_per_node);
        desc.intra_node_bandwidth = self.intra_node_bandwidth;
        desc.inter_node_bandwidth = self.inter_node_bandwidth;
        desc.latency_seconds = self.latency.as_secs_f64();
        desc.communication_sms = ffi::int(self.communication_sms);
        if let Some(logger) = &self.logger {
            desc.log = Some(transport::log);
            desc.log_user = Arc::as_ptr(logger).cast_mut().cast();
        }
        Ok(desc)
    }
}
