//! Muon as a [`candle_nn::Optimizer`], for variables on the CPU or, with the feature
//! `candle-cuda`, on a GPU.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{Optimizer, VarBuilder, VarMap};
//! use meshmuon::candle::{Config, Muon};
//!
//! let vars = VarMap::new();
//! let layer = candle_nn::linear(8, 4, VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu))?;
//! let mut optimizer = Muon::from_varmap(&vars, Config::new())?;
//!
//! let input = Tensor::ones((2, 8), DType::F32, &Device::Cpu)?;
//! optimizer.backward_step(&layer.forward(&input)?.sqr()?.mean_all()?)?;
//! assert_eq!(optimizer.last_step().map(|stats| stats.num_updated), Some(2));
//! # Ok::<(), candle_core::Error>(())
//! ```

#[cfg_attr(not(feature = "candle-cuda"), path = "candle/no_cuda.rs")]
mod cuda;
mod lending;
mod locks;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, PoisonError};

use candle_core::backprop::GradStore;
use candle_core::{bail, DType, Device, DeviceLocation, Result, Tensor, Var};
use candle_nn::VarMap;

use self::cuda::Queue;
use self::lending::{lend, storage_key, Lent};
use crate::{Bucket, CollectiveOptions, Error, Group, Mesh, Optimizer, OptimizerBuilder, Param};
use crate::{MatrixView, Role, StepOptions, StepStats, Tensors};

/// The index of the Muon group.
pub const MUON_GROUP: usize = 0;
/// The index of the AdamW group.
pub const ADAMW_GROUP: usize = 1;

/// The usual names of output layers, and of embeddings that don't say "embed".
const ADAMW_MODULES: [&str; 7] = [
    "classifier",
    "head",
    "lm_head",
    "output",
    "score",
    "wpe",
    "wte",
];

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

type Describe = dyn Fn(&str, &[usize]) -> Param + Send + Sync;

#[derive(Clone)]
struct Warn(Arc<dyn Fn(&str) + Send + Sync>);

impl fmt::Debug for Warn {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Warn")
    }
}

/// Options of [`Muon`].
#[derive(Clone)]
#[must_use]
pub struct Config {
    muon: Group,
    adamw: Group,
    optimizer: OptimizerBuilder,
    data_parallel: Option<Mesh>,
    step_options: StepOptions,
    describe: Arc<Describe>,
    warn: Warn,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            muon: Group::muon(),
            adamw: Group::adamw(),
            optimizer: Optimizer::builder(),
            data_parallel: None,
            step_options: StepOptions::new(),
            describe: Arc::new(route),
            warn: Warn(Arc::new(|warning| {
                eprintln!("meshmuon: warning: {warning}")
            })),
        }
    }
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The group of hidden matrices and convolutions, under any rule. Its lr is the optimizer's
        /// learning rate.
        muon(muon: Group) = muon;
        /// The group of the other variables, under any rule without matrices. Its lr keeps its ratio to
        /// the learning rate.
        adamw(adamw: Group) = adamw;
        /// The mesh, buckets, precision and so on. It must have no parameters or groups.
        optimizer(optimizer: OptimizerBuilder) = optimizer;
        /// The ranks to average gradients over before each step, which must start from the same
        /// weights. They also divide the matrices among them, unless [`optimizer`](Self::optimizer) has
        /// a mesh.
        data_parallel(mesh: &Mesh) = Some(mesh.clone());
        /// Clipping, loss scale, and what a non-finite gradient does. The stream is always candle's.
        step_options(options: StepOptions) = options;
    }

    /// Describes a variable from its name and shape. The default is [`route`]. For a variable that is
    /// a shard, return the global shape and the placements.
    pub fn describe(
        mut self,
        describe: impl Fn(&str, &[usize]) -> Param + Send + Sync + 'static,
    ) -> Self {
        self.describe = Arc::new(describe);
        self
    }

    /// Receives the [warnings](Optimizer::take_warnings), after creation and each step. By default
    /// they are printed to the standard error.
    pub fn on_warning(mut self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.warn = Warn(Arc::new(warn));
        self
    }

    fn mesh(&self) -> Option<&Mesh> {
        self.optimizer.mesh.as_ref().or(self.data_parallel.as_ref())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Config")
            .field("muon", &self.muon)
            .field("adamw", &self.adamw)
            .finish_non_exhaustive()
    }
}

/// Sends vectors, embeddings and output layers to AdamW, and all else to Muon as `[out, in...]`.
///
/// It goes by the variable's own module: `embed_tokens.weight` and `lm_head.weight` go to AdamW, but
/// not `attention.output.dense.weight`. A stack of experts needs a [`MatrixView`] of its own.
pub fn route(name: &str, shape: &[usize]) -> Param {
    let param = Param::new(name, shape);
    let module = name.strip_suffix(".weight").unwrap_or(name);
    let module = module.rsplit('.').next().unwrap_or(module);
    let is_vector = shape.iter().filter(|&&size| size > 1).count() < 2;
    if is_vector || module.contains("embed") || ADAMW_MODULES.contains(&module) {
        return param.group(ADAMW_GROUP);
    }
    param.group(MUON_GROUP).view(MatrixView::new().outputs([0]))
}

/// Muon for matrices, and AdamW for the other variables.
///
/// A step writes the variables in place, and reads the gradients where they are. Other threads that use
/// a variable wait for it. With candle 0.11.0 it works on copies instead. On CUDA it follows the work
/// on candle's stream, and returns when it is done.
#[derive(Debug)]
pub struct Muon {
    optimizer: Optimizer,
    vars: Vec<Var>,
    device: Device,
    averaging: Option<(Vec<Bucket>, CollectiveOptions)>,
    options: StepOptions,
    adamw_lr_ratio: Option<f64>,
    last_step: Option<StepStats>,
    warn: Warn,
}

impl Muon {
    /// Takes a map's variables in the order of their names, which every process agrees on. Collective.
    pub fn from_varmap(vars: &VarMap, config: Config) -> Result<Self> {
        let named = vars
            .data()
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        Self::from_named(named, config)
    }

    /// Takes variables in the order of their names. Integer ones are left out, and one with several
    /// names is updated once, by AdamW if any of its names says so. Collective.
    pub fn from_named(
        vars: impl IntoIterator<Item = (String, Var)>,
        config: Config,
    ) -> Result<Self> {
        let mut named: Vec<_> = vars.into_iter().collect();
        named.sort_by(|(left, _), (right, _)| left.cmp(right));
        Self::create(named, config)
    }

    fn create(named: Vec<(String, Var)>, mut config: Config) -> Result<Self> {
        let (mut params, mut vars) = (Vec::<Param>::new(), Vec::<Var>::new());
        for (name, var) in named.into_iter().filter(|(_, var)| var.dtype().is_float()) {
            check(&name, &var, vars.first().unwrap_or(&var).device())?;
            let param = (config.describe)(&name, var.dims());
            match vars.iter().position(|earlier| earlier.id() == var.id()) {
                Some(tied) if param.group == ADAMW_GROUP => params[tied] = param,
                Some(_) => {}
                None => {
                    params.push(param);
                    vars.push(var);
                }
            }
        }
        if !config.optimizer.groups.is_empty() || !config.optimizer.params.is_empty() {
            bail!("Config::optimizer must have no groups or parameters: set `muon`, `adamw` and `describe`");
        }
        let device = vars.first().map_or(Device::Cpu, |var| var.device().clone());
        Queue::of(&device)?;
        config.optimizer.mesh = Some(mesh_for(&device, config.mesh())?);
        let builder = config.optimizer.group(config.muon).group(config.adamw);
        let optimizer = builder.params(params).build()?;
        let averaging = match &config.data_parallel {
            Some(mesh) => Some((optimizer.buckets()?, CollectiveOptions::new().mesh(mesh))),
            None => None,
        };
        let rates = optimizer.groups()[ADAMW_GROUP]
            .lr
            .zip(optimizer.groups()[MUON_GROUP].lr);
        let adamw_lr_ratio = rates
            .map(|(adamw, muon)| adamw / muon)
            .filter(|r| r.is_finite());
        let mut muon = Self {
            optimizer,
            vars,
            device,
            averaging,
            options: config.step_options,
            adamw_lr_ratio,
            last_step: None,
            warn: config.warn,
        };
        muon.pass_on_warnings()?;
        Ok(muon)
    }

    fn pass_on_warnings(&mut self) -> Result<()> {
        for warning in self.optimizer.take_warnings()? {
            (self.warn.0)(&warning);
        }
        Ok(())
    }

    /// The optimizer beneath, for its plan and state.
    pub fn inner(&self) -> &Optimizer {
        &self.optimizer
    }

    /// The optimizer beneath, for its groups and checkpoints.
    pub fn inner_mut(&mut self) -> &mut Optimizer {
        &mut self.optimizer
    }

    /// What the latest step did.
    pub fn last_step(&self) -> Option<&StepStats> {
        self.last_step.as_ref()
    }

    /// Each variable's gradient, in a form that can be lent beside the variables.
    fn gradients(&self, grads: &GradStore) -> Result<Vec<Option<Tensor>>> {
        let written: HashSet<_> = self.vars.iter().map(|var| storage_key(var)).collect();
        let gradient = |(var, param): (&Var, &crate::ParamInfo)| {
            let Some(grad) = grads.get(var) else {
                // Each rank must bring the same tensors to the average.
                return self
                    .averaging
                    .as_ref()
                    .map(|_| var.zeros_like())
                    .transpose();
            };
            let name = format!("the gradient of {}", param.name);
            check(&name, grad, &self.device)?;
            if grad.elem_count() != var.elem_count() {
                bail!(
                    "{name} has the shape {:?}, not {:?}",
                    grad.dims(),
                    var.dims()
                );
            }
            let mut grad = grad.detach();
            if grad.dims() != var.dims() {
                grad = grad.reshape(var.dims())?;
            }
            let strides_fit = grad.is_contiguous() || grad.dims() == param.local_shape;
            if !strides_fit || written.contains(&storage_key(&grad)) {
                grad = grad.force_contiguous()?;
            }
            Ok(Some(grad))
        };
        self.vars
            .iter()
            .zip(self.optimizer.params())
            .map(gradient)
            .collect()
    }

    /// Takes part in the step's first collective with a tensor that the library refuses, which tells
    /// the ranks that would otherwise wait for this one.
    fn refuse_step(&mut self, queue: &Queue) {
        let tensors = Tensors::new().with(Role::Grad, usize::MAX, &[0.0f32]);
        let _ = match &self.averaging {
            Some((buckets, options)) if !buckets.is_empty() => {
                buckets[0].reduce(tensors, &options.clone().stream(queue.stream()))
            }
            _ => {
                let options = self.options.clone().stream(queue.stream());
                self.optimizer.step_with(tensors, &options).map(drop)
            }
        };
    }

    /// Replaces each gradient by its mean over the data-parallel ranks, in a new tensor.
    fn average(&self, queue: &Queue, grads: &mut [Option<Tensor>]) -> Result<()> {
        let Some((buckets, options)) = &self.averaging else {
            return Ok(());
        };
        let options = options.clone().stream(queue.stream());
        for bucket in buckets {
            let mut own = vec![None; grads.len()];
            for &param in bucket.params() {
                let mean = grads[param].as_ref().map(Tensor::zeros_like).transpose()?;
                own[param] = std::mem::replace(&mut grads[param], mean);
            }
            let mut means = present(Role::Grad, grads);
            means.retain(|mean| own[mean.param].is_some());
            lend(queue, &means, &present(Role::FullGrad, &own), |tensors| {
                bucket.reduce(tensors, &options)
            })?;
        }
        Ok(())
    }
}

fn present(role: Role, tensors: &[Option<Tensor>]) -> Vec<Lent<'_>> {
    let numbered = tensors.iter().enumerate();
    numbered
        .filter_map(|(param, tensor)| {
            tensor.as_ref().map(|tensor| Lent {
                role,
                param,
                tensor,
            })
        })
        .collect()
}

fn check(name: &str, tensor: &Tensor, device: &Device) -> Result<()> {
    let (dtype, place) = (tensor.dtype(), tensor.device().location());
    if ![DType::F32, DType::BF16, DType::F16].contains(&dtype) || tensor.device().is_metal() {
        bail!("{name} is {dtype:?} on {place:?}, but must be F32, BF16 or F16, on the CPU or CUDA");
    }
    if !tensor.device().same_device(device) {
        let first = device.location();
        bail!("{name} is on {place:?}, but must share the first variable's `Device`, on {first:?}");
    }
    Ok(())
}

/// The given mesh if it is on this device, or else one rank there.
fn mesh_for(device: &Device, given: Option<&Mesh>) -> Result<Mesh> {
    let place = device.location();
    let gpu = match place {
        DeviceLocation::Cuda { gpu_id } => Some(gpu_id),
        _ => None,
    };
    let Some(mesh) = given else {
        let on_gpu = |gpu| {
            Mesh::builder()
                .device(crate::Device::Cuda)
                .device_index(gpu)
        };
        return Ok(gpu.map_or_else(Mesh::builder, on_gpu).build()?);
    };
    let mesh_gpu = (mesh.device() == crate::Device::Cuda).then(|| mesh.device_index());
    if mesh_gpu != gpu {
        let other = mesh_gpu.map_or(DeviceLocation::Cpu, |gpu_id| DeviceLocation::Cuda {
            gpu_id,
        });
        bail!("the variables are on {place:?}, but the mesh is on {other:?}");
    }
    Ok(mesh.clone())
}

impl candle_nn::Optimizer for Muon {
    type Config = Config;

    /// Without names, variables are routed by shape alone, and their order differs from process to
    /// process. So this is refused on several ranks; prefer [`Muon::from_varmap`].
    fn new(vars: Vec<Var>, config: Config) -> Result<Self> {
        if config.mesh().is_some_and(|mesh| mesh.size() > 1) {
            bail!("ranks cannot agree on the order of unnamed variables: use Muon::from_varmap");
        }
        let named = vars.into_iter().enumerate();
        Self::create(
            named
                .map(|(index, var)| (format!("var{index}"), var))
                .collect(),
            config,
        )
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let queue = Queue::of(&self.device)?;
        let mut grads = self
            .gradients(grads)
            .inspect_err(|_| self.refuse_step(&queue))?;
        self.average(&queue, &mut grads)?;

        let weights: Vec<_> = self.vars.iter().map(|var| Some(var.detach())).collect();
        let (weights, grads) = (present(Role::Weight, &weights), present(Role::Grad, &grads));
        let options = self.options.clone().stream(queue.stream());
        let step = |tensors: Tensors<'_>| self.optimizer.step_with(tensors, &options);
        self.last_step = Some(lend(&queue, &weights, &grads, step)?);
        self.pass_on_warnings()
    }

    fn learning_rate(&self) -> f64 {
        self.optimizer.groups()[MUON_GROUP].lr.unwrap_or(f64::NAN)
    }

    fn set_learning_rate(&mut self, lr: f64) {
        let groups = self.optimizer.groups_mut();
        groups[MUON_GROUP].lr = Some(lr);
        if let Some(ratio) = self.adamw_lr_ratio {
            groups[ADAMW_GROUP].lr = Some(lr * ratio);
        }
    }
}
