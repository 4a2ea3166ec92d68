use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::check;
use crate::ffi::{self, Arena};
use crate::tensors::{check_access, describe};
use crate::{sys, DType, Device, Error, Group, Mesh, Result, Stream, Tensor, Workspace};

/// Newton-Schulz alone, on `[batch..., rows, columns]`. Local. On CUDA it only queues the work.
///
/// ```
/// # use meshmuon::{Orthogonalizer, Tensor};
/// let mut matrix = [3.0f32, 0.0, 0.0, 0.0, 0.1, 0.0];
/// Orthogonalizer::new().run_in_place(Tensor::from(&mut matrix).shaped([2, 3])?)?;
/// // Both singular values are now near 1.
/// assert!((matrix[0] - 1.0).abs() < 0.35 && (matrix[4] - 1.0).abs() < 0.35);
/// # Ok::<(), meshmuon::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Orthogonalizer {
    mesh: Option<Mesh>,
    group: Group,
    precision: Option<DType>,
    stream: Stream,
    workspace: Option<Arc<Mutex<Workspace>>>,
}

impl Orthogonalizer {
    /// Five Jordan steps on the CPU.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Gives the device, and keeps plans for later calls.
        mesh(mesh: &Mesh) = Some(mesh.clone());
        /// Gives the Newton-Schulz options.
        group(group: Group) = group;
        /// The precision. The default is fp32 on the CPU and fp16 on CUDA.
        precision(precision: DType) = Some(precision);
        /// On CUDA: the stream to order the work on.
        stream(stream: Stream) = stream;
        /// The scratch to work in, of at least [`workspace_bytes`](Self::workspace_bytes), in place of
        /// memory that the mesh would keep. Clones share it, and take turns.
        workspace(workspace: Workspace) = Some(Arc::new(Mutex::new(workspace)));
    }

    /// The scratch that a run on matrices of this shape and type needs. The mesh may be plan-only.
    pub fn workspace_bytes(&self, shape: &[usize], dtype: DType) -> Result<usize> {
        let mut arena = Arena::default();
        let matrices = filled!(sys::muon_tensor {
            dtype: dtype.to_raw(),
            shape: arena.sizes(shape),
            ndim: ffi::int(shape.len()),
        });
        let desc = self.describe(&matrices, &matrices, &mut arena)?;
        let mut bytes = 0;
        // SAFETY: what the description points to outlives the call, which reads no data.
        check(unsafe {
            sys::muon_orthogonalize_workspace_bytes(self.raw_mesh(), &desc, &mut bytes)
        })?;
        Ok(bytes as usize)
    }

    /// Writes the result to `output`. The input needs a [shape](Tensor::shaped).
    pub fn run<'a>(&self, input: Tensor<'a>, output: impl Into<Tensor<'a>>) -> Result<()> {
        self.call(&input, &output.into())
    }

    /// Overwrites `matrices`, which needs a [shape](Tensor::shaped).
    pub fn run_in_place(&self, matrices: Tensor<'_>) -> Result<()> {
        self.call(&matrices, &matrices)
    }

    fn call(&self, input: &Tensor<'_>, output: &Tensor<'_>) -> Result<()> {
        let device = self.mesh.as_ref().map_or(Device::Cpu, Mesh::device);
        for (name, tensor, written) in [("input", input, false), ("output", output, true)] {
            let refuse = |cause| Error::invalid(format!("the {name} {cause}"));
            check_access(tensor, device, written).map_err(refuse)?;
        }
        let mut arena = Arena::default();
        let raw_input = describe(input, None, &mut arena)?;
        let raw_output = describe(output, input.shape.as_deref(), &mut arena)?;
        let mut desc = self.describe(&raw_input, &raw_output, &mut arena)?;
        let mut workspace = self
            .workspace
            .as_ref()
            .map(|shared| shared.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(workspace) = &mut workspace {
            (desc.workspace, desc.workspace_bytes) = workspace.as_raw(device)?;
        }
        // SAFETY: host memory is borrowed until the work is done. Whoever wrapped a device pointer
        // vouched for its lifetime.
        check(unsafe { sys::muon_orthogonalize(self.raw_mesh(), &desc) })
    }

    fn describe(
        &self,
        input: &sys::muon_tensor,
        output: &sys::muon_tensor,
        arena: &mut Arena,
    ) -> Result<sys::muon_orthogonalize_desc> {
        let group = self.group.describe(arena)?;
        Ok(filled!(sys::muon_orthogonalize_desc {
            precision: self
                .precision
                .map_or(sys::MUON_DTYPE_DEFAULT, DType::to_raw),
            input,
            output,
            group: arena.array([group]),
            stream: self.stream.to_raw(),
        }))
    }

    fn raw_mesh(&self) -> *mut sys::muon_mesh {
        self.mesh.as_ref().map_or(ptr::null_mut(), Mesh::as_raw)
    }
}
