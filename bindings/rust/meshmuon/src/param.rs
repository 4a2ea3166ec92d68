use std::ptr;

use crate::ffi::{self, Arena, Init};
use crate::{sys, DType, Error, Mesh, Result};

/// How one mesh axis divides a tensor. Axes apply in order, each to what the earlier ones left.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank of the axis holds the same elements.
    Replicate,
    /// This dimension is cut into chunks of the rounded-up size; the last may be short or empty.
    /// A negative dimension counts from the end.
    Shard(i32),
    /// FSDP on a dimension that a later axis shards too.
    StridedShard {
        /// The dimension.
        dim: i32,
        /// The parts that it is first cut into. Each is sharded, and a rank joins its chunks.
        split_factor: usize,
    },
    /// This rank of the axis holds everything, the others nothing.
    Owned(usize),
    /// The tensor is flattened, and rank `i` of the axis holds elements `cuts[i]..cuts[i + 1]`.
    Flat(Vec<usize>),
}

impl Placement {
    fn describe(&self, arena: &mut Arena) -> Result<sys::muon_placement> {
        let mut raw = sys::muon_placement::init()?;
        match self {
            Self::Replicate => raw.kind = sys::MUON_PLACEMENT_REPLICATE,
            Self::Shard(dim) => (raw.kind, raw.dim) = (sys::MUON_PLACEMENT_SHARD, *dim),
            Self::StridedShard { dim, split_factor } => {
                raw.kind = sys::MUON_PLACEMENT_STRIDED_SHARD;
                (raw.dim, raw.split_factor) = (*dim, ffi::int(*split_factor));
            }
            Self::Owned(owner) => {
                (raw.kind, raw.owner) = (sys::MUON_PLACEMENT_OWNED, ffi::int(*owner))
            }
            Self::Flat(cuts) => {
                raw.kind = sys::MUON_PLACEMENT_FLAT;
                (raw.cuts, raw.num_cuts) = (arena.sizes(cuts), ffi::int(cuts.len()));
            }
        }
        Ok(raw)
    }
}

/// A box of the global tensor that one rank holds. Like its C struct, it never gains a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorBox {
    /// The holder, within the parameter's mesh.
    pub rank: usize,
    /// Its first index in the global tensor.
    pub origin: Vec<usize>,
    /// Its size in each dimension.
    pub extent: Vec<usize>,
    /// Its first index in the rank's local tensor. Empty means zeros.
    pub local_origin: Vec<usize>,
}

impl TensorBox {
    /// # Safety
    /// `boxes` points to `count` boxes of `ndim` dimensions.
    pub(crate) unsafe fn read_all(boxes: *const sys::muon_box, count: i32, ndim: i32) -> Vec<Self> {
        // SAFETY: by the contract.
        unsafe {
            let read = |held: &sys::muon_box| Self {
                rank: held.rank as usize,
                origin: ffi::sizes(held.origin, ndim),
                extent: ffi::sizes(held.extent, ndim),
                local_origin: ffi::sizes(held.local_origin, ndim),
            };
            ffi::slice(boxes, count).iter().map(read).collect()
        }
    }

    fn describe(&self, param: &Param, arena: &mut Arena) -> Result<sys::muon_box> {
        let (name, ndim) = (&param.name, param.shape.len());
        let local_fits = self.local_origin.is_empty() || self.local_origin.len() == ndim;
        if self.origin.len() != ndim || self.extent.len() != ndim || !local_fits {
            return Err(Error::invalid(format!(
                "{name}: {self:?} must have {ndim} dimensions"
            )));
        }
        Ok(filled!(sys::muon_box {
            rank: ffi::int(self.rank),
            origin: arena.sizes(&self.origin),
            extent: arena.sizes(&self.extent),
            local_origin: arena.sizes(&self.local_origin),
        }))
    }
}

/// Which matrices a tensor holds. The default is one matrix, `[out, in...]`.
///
/// Negative axes count from the end. Axes left unnamed become batch axes if outputs and inputs are
/// both given, and otherwise whichever of the two is not.
///
/// ```
/// # use meshmuon::MatrixView;
/// let stacked_experts = MatrixView::new().batch([0]);
/// let in_by_out = MatrixView::new().outputs([1]);
/// let fused_qkv = MatrixView::new().sections([4096, 1024, 1024]);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct MatrixView {
    batch: Vec<i32>,
    outputs: Vec<i32>,
    inputs: Vec<i32>,
    sections: Vec<usize>,
    query_groups: usize,
    heads: usize,
}

impl MatrixView {
    /// One matrix, `[out, in...]`.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Each index along these axes is a separate matrix.
        batch(axes: impl Into<Vec<i32>>) = axes.into();
        /// These axes are flattened, in this order, into the rows.
        outputs(axes: impl Into<Vec<i32>>) = axes.into();
        /// These axes are flattened, in this order, into the columns.
        inputs(axes: impl Into<Vec<i32>>) = axes.into();
        /// Cuts the rows into matrices of these heights.
        sections(heights: impl Into<Vec<usize>>) = heights.into();
        /// With sections: the rows are this many query groups, each with its share of every section.
        query_groups(query_groups: usize) = query_groups;
        /// Instead of sections: cuts the rows into this many equal matrices.
        heads(heads: usize) = heads;
    }

    fn describe(&self, arena: &mut Arena) -> Result<sys::muon_view> {
        Ok(filled!(sys::muon_view {
            num_batch_axes: ffi::int(self.batch.len()),
            num_output_axes: ffi::int(self.outputs.len()),
            num_input_axes: ffi::int(self.inputs.len()),
            batch_axes: arena.array(self.batch.clone()),
            output_axes: arena.array(self.outputs.clone()),
            input_axes: arena.array(self.inputs.clone()),
            sections: arena.sizes(&self.sections),
            num_sections: ffi::int(self.sections.len()),
            query_groups: ffi::int(self.query_groups),
            heads: ffi::int(self.heads),
        }))
    }
}

c_enum! {
    /// Which heads a parameter's output rows hold.
    AttentionKind {
        /// The query heads.
        Q = MUON_ATTENTION_Q,
        /// The key heads.
        K = MUON_ATTENTION_K,
        /// All query heads, all key heads, then any other rows.
        Qkv = MUON_ATTENTION_QKV,
        /// For each key head: its query heads, itself, other rows.
        QkvInterleaved = MUON_ATTENTION_QKV_INTERLEAVED,
    }
}

/// Which attention heads a weight's or bias's output rows belong to, for QK-clip.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Attention {
    kind: AttentionKind,
    query_heads: usize,
    key_heads: usize,
    head_size: usize,
}

impl Attention {
    /// `query_heads` heads of `head_size` rows each, and as many key heads.
    pub fn new(kind: AttentionKind, query_heads: usize, head_size: usize) -> Self {
        Self {
            kind,
            query_heads,
            key_heads: query_heads,
            head_size,
        }
    }

    setters! {
        /// The number of key heads, for grouped-query attention.
        key_heads(key_heads: usize) = key_heads;
    }

    fn describe(&self) -> Result<sys::muon_attention> {
        Ok(filled!(sys::muon_attention {
            kind: self.kind.to_raw(),
            query_heads: ffi::int(self.query_heads),
            key_heads: ffi::int(self.key_heads),
            head_size: ffi::long(self.head_size),
        }))
    }
}

c_enum! {
    /// How a matrix reaches Newton-Schulz.
    #[derive(Default)]
    Strategy {
        /// A request for one owner, but repeating the work across slow links.
        #[default]
        Auto = MUON_STRATEGY_AUTO,
        /// Reported only: one rank holds it whole, and nothing moves.
        Local = MUON_STRATEGY_LOCAL,
        /// It goes to one owner and back.
        Owner = MUON_STRATEGY_OWNER,
        /// Reported only: the result also goes to replicas.
        OwnerAcrossReplicas = MUON_STRATEGY_OWNER_ACROSS_REPLICAS,
        /// Several ranks orthogonalise it.
        Duplicated = MUON_STRATEGY_DUPLICATED,
        /// It stays sharded, and its Gram matrix is summed over ranks. Equal to rounding.
        DistributedGram = MUON_STRATEGY_DISTRIBUTED_GRAM,
        /// Each shard is its own matrix. This changes the result.
        Blockwise = MUON_STRATEGY_BLOCKWISE,
    }
}

/// Describes a parameter. Every rank gives the same description.
#[derive(Clone, Debug)]
#[must_use]
pub struct Param {
    name: String,
    shape: Vec<usize>,
    mesh: Option<Mesh>,
    placements: Vec<Placement>,
    boxes: Vec<TensorBox>,
    view: Option<MatrixView>,
    attention: Option<Attention>,
    pub(crate) group: usize,
    state_dtype: Option<DType>,
    strategy: Strategy,
    flags: i32,
}

impl Param {
    /// A replicated parameter of group 0, with a unique name and its global shape.
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            mesh: None,
            placements: Vec::new(),
            boxes: Vec::new(),
            view: None,
            attention: None,
            group: 0,
            state_dtype: None,
            strategy: Strategy::Auto,
            flags: 0,
        }
    }

    setters! {
        /// Its own mesh, a relative of the optimizer's. It is replicated along axes that are left out.
        mesh(mesh: &Mesh) = Some(mesh.clone());
        /// One placement for each axis of its mesh.
        placements(placements: impl Into<Vec<Placement>>) = placements.into();
        /// Instead of placements: every rank's boxes.
        boxes(boxes: impl Into<Vec<TensorBox>>) = boxes.into();
        /// Which matrices it holds.
        view(view: MatrixView) = Some(view);
        /// Makes it take part in QK-clip.
        attention(attention: Attention) = Some(attention);
        /// The index of its group.
        group(group: usize) = group;
        /// The type of the moments that the library allocates.
        state_dtype(dtype: DType) = Some(dtype);
        /// Overrides its bucket's strategy.
        strategy(strategy: Strategy) = strategy;
    }

    /// Local tensors may be larger than the shard at their start. Give them their own shape.
    pub fn padded(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_PARAM_PADDED, on);
        self
    }

    /// The caller passes the state tensors to each step, zeroed at first.
    pub fn caller_state(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_PARAM_CALLER_STATE, on);
        self
    }

    /// Keeps an fp32 copy of the weight as part of the state.
    pub fn master_weights(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_PARAM_MASTER_WEIGHTS, on);
        self
    }

    /// Rounds a bf16 weight up or down at random, so that on average it takes the whole update. Every
    /// mesh draws alike. Refused for fp16, with a master weight, and with an update tensor.
    pub fn stochastic_rounding(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_PARAM_STOCHASTIC_ROUNDING, on);
        self
    }

    /// On CUDA: keeps the state in pinned host memory. State of the caller's must be pinned, and is
    /// passed like GPU memory.
    pub fn offload_state(mut self, on: bool) -> Self {
        self.flags = ffi::with_flag(self.flags, sys::MUON_PARAM_OFFLOAD_STATE, on);
        self
    }

    pub(crate) fn describe(&self, arena: &mut Arena) -> Result<sys::muon_param_desc> {
        let placements: Result<Vec<_>> =
            self.placements.iter().map(|p| p.describe(arena)).collect();
        let boxes: Result<Vec<_>> = self.boxes.iter().map(|b| b.describe(self, arena)).collect();
        let view = self
            .view
            .as_ref()
            .map(|view| view.describe(arena))
            .transpose()?;
        Ok(filled!(sys::muon_param_desc {
            ndim: ffi::int(self.shape.len()),
            name: arena.string(self.name.as_str())?,
            shape: arena.sizes(&self.shape),
            mesh: self.mesh.as_ref().map_or(ptr::null(), |mesh| mesh.as_raw()),
            placements: arena.array(placements?),
            boxes: arena.array(boxes?),
            num_placements: ffi::int(self.placements.len()),
            num_boxes: ffi::int(self.boxes.len()),
            view: arena.array(view),
            attention: arena.array(
                self.attention
                    .as_ref()
                    .map(Attention::describe)
                    .transpose()?
            ),
            group: ffi::int(self.group),
            state_dtype: self
                .state_dtype
                .map_or(sys::MUON_DTYPE_DEFAULT, DType::to_raw),
            strategy: self.strategy.to_raw(),
            flags: self.flags,
        }))
    }
}
