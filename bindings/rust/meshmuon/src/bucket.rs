use std::sync::Arc;
use std::time::Duration;
use std::{fmt, ptr};

use crate::error::check;
use crate::ffi::{self, Init};
use crate::optimizer::Handle;
use crate::tensors::Call;
use crate::{sys, DType, Error, Mesh, Optimizer, ParamInfo, Result, Stream, Tensors};

c_enum! {
    /// How gradients are combined.
    #[derive(Default)]
    Reduction {
        /// The mean over the ranks that take part.
        #[default]
        Mean = MUON_REDUCE_MEAN,
        /// Their sum.
        Sum = MUON_REDUCE_SUM,
    }
}

/// How an unshard or a reduction runs. All but the stream are alike on every rank.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CollectiveOptions {
    mesh: Option<Mesh>,
    stream: Stream,
    dtype: Option<DType>,
    reduction: Reduction,
}

impl CollectiveOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The data-parallel ranks; the default is each parameter's whole mesh. A full tensor is the
        /// smallest block that holds all their shards. Where that is a slice of the parameter, as with
        /// tensor parallelism, give the full tensor its [shape](crate::Tensor::shaped).
        mesh(mesh: &Mesh) = Some(mesh.clone());
        /// On CUDA: the stream to order the work on.
        stream(stream: Stream) = stream;
        /// The type on the wire.
        dtype(dtype: DType) = Some(dtype);
        /// How gradients are combined.
        reduction(reduction: Reduction) = reduction;
    }
}

/// Parameters that travel together on their own mesh. It keeps its optimizer alive.
///
/// Its collectives are made by every rank of the optimizer's mesh, and ignore the tensors of other
/// buckets and other roles.
pub struct Bucket {
    raw: *mut sys::muon_bucket,
    optimizer: Arc<Handle>,
    all_params: Arc<[ParamInfo]>,
    index: usize,
    name: String,
    params: Vec<usize>,
    ranks: Vec<usize>,
}

// SAFETY: the library takes any call on a bucket from any thread.
unsafe impl Send for Bucket {}
// SAFETY: as above.
unsafe impl Sync for Bucket {}

impl Optimizer {
    /// One bucket.
    pub fn bucket(&self, index: usize) -> Result<Bucket> {
        let mut info = sys::muon_bucket_info::init()?;
        let mut bucket = Bucket {
            raw: ptr::null_mut(),
            optimizer: self.handle.clone(),
            all_params: self.params.clone(),
            index,
            name: String::new(),
            params: Vec::new(),
            ranks: Vec::new(),
        };
        // SAFETY: the handles are live, and the arrays have these lengths.
        unsafe {
            check(sys::muon_optimizer_get_bucket(
                self.as_raw(),
                ffi::int(index),
                &mut bucket.raw,
            ))?;
            check(sys::muon_bucket_get_info(bucket.raw, &mut info))?;
            bucket.name = ffi::string(info.name);
            bucket.params = ffi::sizes(info.params, info.num_params);
            bucket.ranks = ffi::sizes(info.ranks, info.num_ranks);
        }
        Ok(bucket)
    }

    /// Every bucket, in the order that they run.
    pub fn buckets(&self) -> Result<Vec<Bucket>> {
        (0..self.info()?.num_buckets)
            .map(|index| self.bucket(index))
            .collect()
    }
}

impl Bucket {
    /// The C handle, which is valid as long as this bucket.
    pub fn as_raw(&self) -> *mut sys::muon_bucket {
        self.raw
    }

    /// Its place in the order that buckets run.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The indices of its parameters.
    pub fn params(&self) -> &[usize] {
        &self.params
    }

    /// Its mesh through this rank, as ranks of the optimizer's mesh.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Fills each [`FullWeight`](crate::Role::FullWeight) from the ranks' weights. Blocking.
    pub fn unshard(&self, tensors: Tensors<'_>, options: &CollectiveOptions) -> Result<()> {
        self.unshard_while(tensors, options, |_| Ok(()))
    }

    /// Fills each [`Grad`](crate::Role::Grad) from the ranks'
    /// [`FullGrad`](crate::Role::FullGrad). Blocking.
    pub fn reduce(&self, tensors: Tensors<'_>, options: &CollectiveOptions) -> Result<()> {
        self.reduce_while(tensors, options, |_| Ok(()))
    }

    /// Starts an [`unshard`](Self::unshard), runs `meanwhile`, and then waits. This is how the next
    /// layer's weights arrive while this layer computes.
    pub fn unshard_while<T, E: From<Error>>(
        &self,
        tensors: Tensors<'_>,
        options: &CollectiveOptions,
        meanwhile: impl FnOnce(&Request) -> Result<T, E>,
    ) -> Result<T, E> {
        self.run(Call::Unshard, tensors, options, meanwhile)
    }

    /// Starts a [`reduce`](Self::reduce), runs `meanwhile`, and then waits.
    pub fn reduce_while<T, E: From<Error>>(
        &self,
        tensors: Tensors<'_>,
        options: &CollectiveOptions,
        meanwhile: impl FnOnce(&Request) -> Result<T, E>,
    ) -> Result<T, E> {
        self.run(Call::Reduce, tensors, options, meanwhile)
    }

    fn run<T, E: From<Error>>(
        &self,
        call: Call,
        tensors: Tensors<'_>,
        options: &CollectiveOptions,
        meanwhile: impl FnOnce(&Request) -> Result<T, E>,
    ) -> Result<T, E> {
        let loan = tensors.lend(call, self.optimizer.mesh.device(), &self.all_params)?;
        let (first, num_tensors) = loan.as_raw();
        let desc = filled!(sys::muon_collective_desc {
            num_tensors,
            tensors: first,
            mesh: options
                .mesh
                .as_ref()
                .map_or(ptr::null(), |mesh| mesh.as_raw()),
            stream: options.stream.to_raw(),
            dtype: options.dtype.map_or(sys::MUON_DTYPE_DEFAULT, DType::to_raw),
            reduction: options.reduction.to_raw(),
        });
        let start = match call {
            Call::Unshard => sys::muon_bucket_unshard,
            _ => sys::muon_bucket_reduce,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: `request` is dropped before `tensors`, on a panic too, and ends the transfer.
        loan.check(unsafe { start(self.raw, &desc, &mut raw) })?;
        let request = Request {
            raw,
            refusal: loan.refusal,
        };
        let result = meanwhile(&request);
        // Peers can still finish if this rank does, so it waits even after an error.
        let finished = request.wait();
        result.and_then(|value| Ok(finished.map(|()| value)?))
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner, and null is accepted.
        unsafe { sys::muon_bucket_destroy(self.raw) }
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Bucket")
            .field("index", &self.index)
            .field("name", &self.name)
            .field("params", &self.params)
            .field("ranks", &self.ranks)
            .finish()
    }
}

/// A collective in flight, inside [`Bucket::unshard_while`] or [`Bucket::reduce_while`].
///
/// Its buffers stay borrowed until that call returns, even if the request is forgotten:
///
/// ```compile_fail,E0502
/// # use meshmuon::*;
/// # fn f(bucket: &Bucket, mut full: Vec<f32>) -> Result<f32> {
/// let tensors = Tensors::new().with(Role::FullWeight, 0, &mut full);
/// bucket.unshard_while(tensors, &CollectiveOptions::new(), |request| {
///     std::mem::forget(request);
///     Ok(full[0])
/// })
/// # }
/// ```
#[derive(Debug)]
pub struct Request {
    raw: *mut sys::muon_request,
    refusal: Option<Error>,
}

// SAFETY: the library takes any call on a request from any thread.
unsafe impl Sync for Request {}

impl Request {
    /// Waits up to `timeout`, and says whether the request is done. If it failed, returns its error.
    pub fn query(&self, timeout: Duration) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the handle is live.
        self.check(unsafe {
            sys::muon_request_query(self.raw, ffi::milliseconds(timeout), &mut done)
        })?;
        Ok(done != 0)
    }

    /// Blocks until the request is done.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.check(unsafe { sys::muon_request_wait(self.raw) })
    }

    fn check(&self, status: sys::muon_status) -> Result<()> {
        check(status).map_err(|error| self.refusal.clone().unwrap_or(error))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner. After the call nothing touches host tensors.
        unsafe { sys::muon_request_destroy(self.raw) }
    }
}
