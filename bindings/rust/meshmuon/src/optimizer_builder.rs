use std::ptr;

use crate::error::check;
use crate::ffi::{self, Arena};
use crate::{sys, DType, Error, Group, Mesh, Optimizer, Param, Result, Strategy};

c_enum! {
    /// How owners are chosen. A matrix that only one rank holds always stays there.
    #[derive(Default)]
    OwnerPolicy {
        /// Costliest first, each to the least-loaded rank.
        #[default]
        Balanced = MUON_OWNERS_BALANCED,
        /// Costliest first, to each rank in turn.
        RoundRobin = MUON_OWNERS_ROUND_ROBIN,
    }
}

/// Describes a bucket by parameter names. If any is given, each parameter with matrices must match
/// exactly one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BucketConfig {
    name: String,
    patterns: Vec<String>,
    owners: Vec<Option<usize>>,
    axes: Vec<String>,
    owner_policy: OwnerPolicy,
    max_bytes: usize,
    strategy: Strategy,
}

impl BucketConfig {
    /// A bucket with no parameters yet. Its name appears in messages and in the plan.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// Adds the parameters whose names match a glob (`*`, `?`, `[a-z]`, `[!a-z]`).
    pub fn pattern(mut self, glob: impl Into<String>) -> Self {
        self.patterns.push(glob.into());
        self.owners.push(None);
        self
    }

    /// As [`pattern`](Self::pattern), with their owner's rank within the bucket's mesh.
    pub fn pattern_owned_by(mut self, glob: impl Into<String>, owner: usize) -> Self {
        self.patterns.push(glob.into());
        self.owners.push(Some(owner));
        self
    }

    setters! {
        /// The bucket's mesh, among each parameter's axes. The default is the parameter's own mesh.
        axes(names: impl IntoIterator<Item: Into<String>>) =
            names.into_iter().map(Into::into).collect();
        /// How owners are chosen.
        owner_policy(owner_policy: OwnerPolicy) = owner_policy;
        /// Splits the bucket so that a rank owns about this much of each part.
        max_bytes(max_bytes: usize) = max_bytes;
        /// The strategy to request.
        strategy(strategy: Strategy) = strategy;
    }

    fn describe(&self, arena: &mut Arena) -> Result<sys::muon_bucket_desc> {
        Ok(filled!(sys::muon_bucket_desc {
            num_patterns: ffi::int(self.patterns.len()),
            name: arena.string(self.name.as_str())?,
            patterns: arena.strings(&self.patterns)?,
            owners: arena.array(self.owners.iter().map(|owner| owner.map_or(-1, ffi::int))),
            axis_names: arena.strings(&self.axes)?,
            num_axes: ffi::int(self.axes.len()),
            owner_policy: self.owner_policy.to_raw(),
            max_bytes: ffi::long(self.max_bytes),
            strategy: self.strategy.to_raw(),
        }))
    }
}

/// Describes an [`Optimizer`]. Every rank gives the same description.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OptimizerBuilder {
    pub(crate) mesh: Option<Mesh>,
    pub(crate) params: Vec<Param>,
    pub(crate) groups: Vec<Group>,
    buckets: Vec<BucketConfig>,
    bucket_bytes: usize,
    max_workspace_bytes: usize,
    precision: Option<DType>,
    owner_policy: OwnerPolicy,
    flags: i32,
    rounding_seed: u64,
}

impl OptimizerBuilder {
    setters! {
        /// The ranks that take part. The default is one rank on the CPU.
        mesh(mesh: &Mesh) = Some(mesh.clone());
        /// What a rank owns of an automatic bucket.
        bucket_bytes(bucket_bytes: usize) = bucket_bytes;
        /// A cap on each rank's workspace. One that is too small is refused with the minimum.
        max_workspace_bytes(max_workspace_bytes: usize) = max_workspace_bytes;
        /// The precision of Newton-Schulz. The default is fp32 on the CPU and fp16 on CUDA.
        precision(precision: DType) = Some(precision);
        /// How the owners in automatic buckets are chosen.
        owner_policy(owner_policy: OwnerPolicy) = owner_policy;
        /// The seed of [`Param::stochastic_rounding`].
        rounding_seed(rounding_seed: u64) = rounding_seed;
    }

    /// Adds a parameter. They are numbered from 0, and best given in the order of the forward pass.
    pub fn param(self, param: Param) -> Self {
        self.params([param])
    }

    /// Adds parameters.
    pub fn params(mut self, params: impl IntoIterator<Item = Param>) -> Self {
        self.params.extend(params);
        self
    }

    /// Adds a group. They are numbered from 0; without any, there is one [`Group::muon`].
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// Adds a bucket. They run in this order; without any, they are automatic.
    pub fn bucket(mut self, bucket: BucketConfig) -> Self {
        self.buckets.push(bucket);
        self
    }

    /// The caller gives the workspace to [`Optimizer::set_workspace`].
    pub fn caller_workspace(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_OPTIMIZER_CALLER_WORKSPACE, on);
        self
    }

    /// Never chooses kernels by timing them.
    pub fn deterministic(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_OPTIMIZER_DETERMINISTIC, on);
        self
    }

    /// Plans the optimizer, and allocates its state and workspace. Collective and blocking.
    pub fn build(&self) -> Result<Optimizer> {
        let mut arena = Arena::default();
        let (desc, refusal) = self.describe_or_refuse(&mut arena)?;
        let mesh = self
            .mesh
            .clone()
            .map_or_else(|| Mesh::builder().build(), Ok)?;
        let mut raw = ptr::null_mut();
        // SAFETY: `self` and the arena keep alive what the description points to. The handle is new.
        unsafe {
            let status = sys::muon_optimizer_create(mesh.as_raw(), &desc, &mut raw);
            check(status).map_err(|error| refusal.unwrap_or(error))?;
            Optimizer::adopt(raw, mesh, &self.groups)
        }
    }

    /// A rank that returned early would leave its peers waiting. So what Rust cannot describe becomes
    /// a description that the library refuses on every rank, and Rust's reason.
    pub(crate) fn describe_or_refuse(
        &self,
        arena: &mut Arena,
    ) -> Result<(sys::muon_optimizer_desc, Option<Error>)> {
        let refused = filled!(sys::muon_optimizer_desc { num_params: -1 });
        Ok(self
            .describe(arena)
            .map_or_else(|reason| (refused, Some(reason)), |desc| (desc, None)))
    }

    fn describe(&self, arena: &mut Arena) -> Result<sys::muon_optimizer_desc> {
        let params: Result<Vec<_>> = self.params.iter().map(|p| p.describe(arena)).collect();
        let buckets: Result<Vec<_>> = self.buckets.iter().map(|b| b.describe(arena)).collect();
        Ok(filled!(sys::muon_optimizer_desc {
            num_params: ffi::int(self.params.len()),
            num_groups: ffi::int(self.groups.len()),
            num_buckets: ffi::int(self.buckets.len()),
            params: arena.array(params?),
            groups: Group::describe_all(&self.groups, arena)?,
            buckets: arena.array(buckets?),
            bucket_bytes: ffi::long(self.bucket_bytes),
            max_workspace_bytes: ffi::long(self.max_workspace_bytes),
            precision: self
                .precision
                .map_or(sys::MUON_DTYPE_DEFAULT, DType::to_raw),
            owner_policy: self.owner_policy.to_raw(),
            flags: self.flags,
            rounding_seed: self.rounding_seed as i64,
        }))
    }
}
