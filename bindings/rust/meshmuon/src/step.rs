use std::marker::PhantomData;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, ptr};

use crate::error::check;
use crate::ffi::{self, Arena};
use crate::tensors::{Call, Loan};
use crate::{sys, Bucket, Device, Error, Group, Optimizer, Result, StepStats, Stream, Tensors};

c_enum! {
    /// What an infinite or NaN gradient does.
    NonFinite {
        /// Every rank skips the whole step. The default, except in an early step.
        SkipStep = MUON_NONFINITE_SKIP_STEP,
        /// Every rank skips that parameter. The default in an early step.
        SkipParam = MUON_NONFINITE_SKIP_PARAM,
        /// It is used as it is.
        Ignore = MUON_NONFINITE_IGNORE,
    }
}

/// How a step runs. All but the stream are alike on every rank.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StepOptions {
    nonfinite: Option<NonFinite>,
    loss_scale: f64,
    max_grad_norm: f64,
    stream: Stream,
    flags: i32,
}

impl StepOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// What an infinite or NaN gradient does.
        nonfinite(nonfinite: NonFinite) = Some(nonfinite);
        /// Gradients are divided by this.
        loss_scale(loss_scale: f64) = loss_scale;
        /// Gradients are scaled down to this global norm.
        max_grad_norm(max_grad_norm: f64) = max_grad_norm;
        /// On CUDA: the stream that the step follows, and that then waits for the step.
        stream(stream: Stream) = stream;
    }

    /// Buckets are handed over one by one with [`Step::submit`]. Clipping is refused.
    pub fn early(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_STEP_EARLY, on);
        self
    }

    /// On CUDA: whether to capture the step once, and replay it after that. By default a step does
    /// so wherever that is safe.
    pub fn graph(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_STEP_GRAPH, on);
        self.flags = ffi::with_flag(self.flags, sys::MUON_STEP_NO_GRAPH, !on);
        self
    }

    /// On CUDA: times the phases. The CPU always does.
    pub fn timed(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_STEP_TIMED, on);
        self
    }

    fn describe(
        &self,
        loan: &Loan,
        groups: &[Group],
        arena: &mut Arena,
    ) -> Result<sys::muon_step_desc> {
        let is_early = self.flags & sys::MUON_STEP_EARLY != 0;
        let usual = if is_early {
            NonFinite::SkipParam
        } else {
            NonFinite::SkipStep
        };
        let (tensors, num_tensors) = loan.as_raw();
        Ok(filled!(sys::muon_step_desc {
            num_tensors,
            tensors,
            groups: Group::describe_all(groups, arena)?,
            num_groups: ffi::int(groups.len()),
            nonfinite: self.nonfinite.unwrap_or(usual).to_raw(),
            loss_scale: self.loss_scale,
            max_grad_norm: self.max_grad_norm,
            stream: self.stream.to_raw(),
            flags: self.flags,
        }))
    }
}

impl Optimizer {
    /// Takes a whole step with the default options. Collective and blocking.
    pub fn step(&mut self, tensors: Tensors<'_>) -> Result<StepStats> {
        self.step_with(tensors, &StepOptions::new())
    }

    /// Takes a whole step. Collective and blocking.
    pub fn step_with(&mut self, tensors: Tensors<'_>, options: &StepOptions) -> Result<StepStats> {
        let loan = self.lend(&tensors, Call::Step)?;
        let mut arena = Arena::default();
        let desc = options.describe(&loan, self.groups(), &mut arena)?;
        StepStats::read(self.params.len(), |stats| {
            // SAFETY: the tensors are borrowed until the call returns, when the step is done.
            loan.check(unsafe { sys::muon_optimizer_step(self.as_raw(), &desc, stats) })
        })
    }

    /// On CUDA, queues a whole step without blocking; another rank's bad input is then reported by a
    /// later call. On the CPU it blocks. Collective.
    pub fn enqueue(&mut self, tensors: Tensors<'_>, options: &StepOptions) -> Result<()> {
        let loan = self.lend(&tensors, Call::Step)?;
        let mut arena = Arena::default();
        let desc = options.describe(&loan, self.groups(), &mut arena)?;
        // SAFETY: host tensors are borrowed until the step is done. Whoever wrapped a device pointer
        // vouched for its lifetime.
        loan.check(unsafe { sys::muon_optimizer_step(self.as_raw(), &desc, ptr::null_mut()) })
    }

    /// For a step inside the caller's CUDA graph. Call it before the capture, and before a replay
    /// that needs new hyperparameters or pointers. Local.
    pub fn prepare_graph(&mut self, tensors: Tensors<'_>, options: &StepOptions) -> Result<()> {
        let loan = tensors.lend(Call::Step, Device::Cuda, &self.params)?;
        let mut arena = Arena::default();
        let desc = options.describe(&loan, self.groups(), &mut arena)?;
        // SAFETY: the loan holds only device pointers, whose lifetime their wrapper vouched for.
        loan.check(unsafe { sys::muon_optimizer_prepare_graph(self.as_raw(), &desc) })
    }

    /// Starts a step, runs `meanwhile` while it is in flight, and then waits for it. Collective.
    ///
    /// The closure only borrows the [`Step`], so nothing can forget it. If the closure fails or
    /// panics before an early step has all its buckets, the step is aborted, which fails the optimizer.
    ///
    /// ```
    /// # use meshmuon::{Optimizer, Param, StepOptions, Tensors};
    /// let mut optimizer = Optimizer::builder().param(Param::new("w", [2, 3])).build()?;
    /// let mut weight = vec![0.0f32; 6];
    /// let bucket = optimizer.bucket(0)?;
    /// let tensors = Tensors::new().weight(0, &mut weight);
    /// let stats = optimizer.step_while(Tensors::new(), &StepOptions::new().early(true), |step| {
    ///     let grad = vec![1.0f32; 6]; // From the backward pass. The step takes it over.
    ///     step.submit(&bucket, tensors.grad(0, grad))
    /// })?;
    /// assert_eq!(stats.num_updated, 1);
    /// # Ok::<(), meshmuon::Error>(())
    /// ```
    pub fn step_while<'env, E: From<Error>>(
        &mut self,
        tensors: Tensors<'env>,
        options: &StepOptions,
        meanwhile: impl FnOnce(&Step<'_, 'env>) -> Result<(), E>,
    ) -> Result<StepStats, E> {
        let loan = self.lend(&tensors, Call::Step)?;
        let mut arena = Arena::default();
        let desc = options.describe(&loan, self.groups(), &mut arena)?;
        let mut raw = ptr::null_mut();
        // SAFETY: `step` holds the tensors, and ends the step before it lets go of them.
        loan.check(unsafe { sys::muon_step_begin(self.as_raw(), &desc, &mut raw) })?;
        let lent = Lent {
            tensors: vec![tensors],
            refusal: loan.refusal,
        };
        let step = Step {
            raw,
            optimizer: self,
            lent: Mutex::new(lent),
            _invariant: PhantomData,
        };
        if let Err(error) = meanwhile(&step) {
            // Peers can still finish if this rank does. Waiting is refused if a bucket is missing.
            let _ = step.wait();
            return Err(error);
        }
        Ok(step.stats()?)
    }
}

struct Lent<'env> {
    tensors: Vec<Tensors<'env>>,
    refusal: Option<Error>,
}

/// A step in flight, inside [`Optimizer::step_while`]. Buffers are borrowed for `'env`, which
/// outlasts that call. Threads may share it.
///
/// The compiler refuses code that touches a buffer while the step has it,
///
/// ```compile_fail,E0499
/// # use meshmuon::*;
/// # fn f(optimizer: &mut Optimizer, mut weight: Vec<f32>) -> Result<StepStats> {
/// let tensors = Tensors::new().weight(0, &mut weight);
/// optimizer.step_while(tensors, &StepOptions::new(), |_| {
///     weight[0] = 1.0;
///     Ok(())
/// })
/// # }
/// ```
///
/// that frees one, even after forgetting the step,
///
/// ```compile_fail,E0505
/// # use meshmuon::*;
/// # fn f(optimizer: &mut Optimizer, grad: Vec<f32>) -> Result<StepStats> {
/// let tensors = Tensors::new().grad(0, &grad);
/// optimizer.step_while(tensors, &StepOptions::new(), |step| {
///     std::mem::forget(step);
///     drop(grad);
///     Ok(())
/// })
/// # }
/// ```
///
/// that submits one which dies before the step ends,
///
/// ```compile_fail,E0597
/// # use meshmuon::*;
/// # fn f(optimizer: &mut Optimizer, bucket: &Bucket) -> Result<StepStats> {
/// optimizer.step_while(Tensors::new(), &StepOptions::new().early(true), |step| {
///     let grad = vec![1.0f32; 6];
///     step.submit(bucket, Tensors::new().grad(0, &grad))?;
///     Ok(())
/// })
/// # }
/// ```
///
/// that carries the step out of the closure,
///
/// ```compile_fail,E0521
/// # use meshmuon::*;
/// # fn f(optimizer: &mut Optimizer) -> Result<StepStats> {
/// let mut escaped = None;
/// optimizer.step_while(Tensors::new(), &StepOptions::new(), |step| {
///     escaped = Some(step);
///     Ok(())
/// })
/// # }
/// ```
///
/// or that holds the optimizer's state across a step.
///
/// ```compile_fail,E0502
/// # use meshmuon::*;
/// # fn f(optimizer: &mut Optimizer) -> Result<f32> {
/// let momentum = optimizer.state::<f32>(0, Role::Momentum)?;
/// optimizer.step(Tensors::new())?;
/// Ok(momentum[0])
/// # }
/// ```
pub struct Step<'step, 'env> {
    raw: *mut sys::muon_step,
    optimizer: &'step Optimizer,
    lent: Mutex<Lent<'env>>,
    /// If `'env` could shrink, a short-lived buffer could be submitted.
    _invariant: PhantomData<&'env mut &'env ()>,
}

// SAFETY: the library takes any call on a step from any thread.
unsafe impl Sync for Step<'_, '_> {}

impl<'env> Step<'_, 'env> {
    /// Hands a bucket to an [early](StepOptions::early) step, once its gradients are ready. Never
    /// blocks. Bad input skips this bucket on every rank, and is reported when the step is done.
    pub fn submit(&self, bucket: &Bucket, tensors: Tensors<'env>) -> Result<()> {
        let loan = self.optimizer.lend(&tensors, Call::Step)?;
        let mut lent = self.lent();
        lent.tensors.push(tensors);
        lent.refusal = lent.refusal.take().or_else(|| loan.refusal.clone());
        drop(lent);
        let (first, count) = loan.as_raw();
        // SAFETY: `self` holds the tensors, and ends the step before it lets go of them.
        loan.check(unsafe { sys::muon_step_submit(self.raw, bucket.as_raw(), first, count) })
    }

    /// Waits up to `timeout`, and says whether the step is done. If it failed, returns its error.
    pub fn query(&self, timeout: Duration) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the handle is live.
        self.check(unsafe {
            sys::muon_step_query(self.raw, ffi::milliseconds(timeout), &mut done)
        })?;
        Ok(done != 0)
    }

    /// Blocks until the step is done. Every bucket must be in.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.check(unsafe { sys::muon_step_wait(self.raw) })
    }

    fn stats(&self) -> Result<StepStats> {
        StepStats::read(self.optimizer.params.len(), |stats| {
            // SAFETY: the handle is live.
            self.check(unsafe { sys::muon_step_get_stats(self.raw, stats) })
        })
    }

    fn lent(&self) -> MutexGuard<'_, Lent<'env>> {
        self.lent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self, status: sys::muon_status) -> Result<()> {
        check(status).map_err(|error| self.lent().refusal.clone().unwrap_or(error))
    }
}

impl fmt::Debug for Step<'_, '_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Step").finish_non_exhaustive()
    }
}

impl Drop for Step<'_, '_> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner. After the call nothing touches host tensors.
        unsafe { sys::muon_step_destroy(self.raw) }
    }
}
