//! Lends the memory of candle's tensors to one call of the library.

use std::ops::Range;

use candle_core::{bail, CpuStorage, Layout, Result, Storage};

use super::cuda::Queue;
use super::locks::{lock_all, Lock};
use crate::{Role, Tensor, Tensors};

/// A tensor of a call.
pub(super) struct Lent<'a> {
    pub(super) role: Role,
    pub(super) param: usize,
    pub(super) tensor: &'a candle_core::Tensor,
}

/// Equal for tensors that share their memory.
pub(super) fn storage_key(tensor: &candle_core::Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0) as usize
}

/// Runs `call` while nothing else can use the `written` tensors, or write the `read` ones. A written
/// tensor shares its memory with no other.
pub(super) fn lend<T>(
    queue: &Queue,
    written: &[Lent<'_>],
    read: &[Lent<'_>],
    call: impl FnOnce(Tensors<'_>) -> crate::Result<T>,
) -> Result<T> {
    let (write_locks, read_locks) = (locks_of(written)?, locks_of(read)?);
    let (mut writing, reading) = lock_all(&write_locks, &read_locks);
    let mut uses = Vec::new();
    let mut tensors = Tensors::new();
    for (lent, storage) in written.iter().zip(&mut writing) {
        let span = span_of(lent.tensor.layout());
        let memory = match &mut **storage {
            Storage::Cpu(CpuStorage::F32(values)) => (&mut values[span]).into(),
            Storage::Cpu(CpuStorage::BF16(values)) => (&mut values[span]).into(),
            Storage::Cpu(CpuStorage::F16(values)) => (&mut values[span]).into(),
            Storage::Cuda(storage) => queue.write(storage, span, &mut uses)?,
            _ => bail!("a {:?} cannot be {:?}", lent.role, lent.tensor.dtype()),
        };
        tensors.push(lent.role, lent.param, lent.lay_out(memory)?);
    }
    for (lent, storage) in read.iter().zip(&reading) {
        let span = span_of(lent.tensor.layout());
        let memory = match &**storage {
            Storage::Cpu(CpuStorage::F32(values)) => values[span].into(),
            Storage::Cpu(CpuStorage::BF16(values)) => values[span].into(),
            Storage::Cpu(CpuStorage::F16(values)) => values[span].into(),
            Storage::Cuda(storage) => queue.read(storage, span, &mut uses)?,
            _ => bail!("a {:?} cannot be {:?}", lent.role, lent.tensor.dtype()),
        };
        tensors.push(lent.role, lent.param, lent.lay_out(memory)?);
    }
    let result = call(tensors)?;
    drop(uses);
    drop((writing, reading));
    for (lent, lock) in written.iter().zip(write_locks) {
        lock.write_back(lent.tensor)?;
    }
    Ok(result)
}

fn locks_of<'a>(list: &[Lent<'a>]) -> Result<Vec<Lock<'a>>> {
    list.iter().map(|lent| Lock::of(lent.tensor)).collect()
}

impl Lent<'_> {
    /// A dense shard takes the shape that its placement gives it.
    fn lay_out<'m>(&self, memory: Tensor<'m>) -> crate::Result<Tensor<'m>> {
        let layout = self.tensor.layout();
        if layout.is_contiguous() && self.role != Role::FullGrad {
            return Ok(memory);
        }
        let strides: Vec<_> = layout.stride().iter().map(|&s| s as isize).collect();
        memory.strided(layout.dims(), strides, 0)
    }
}

/// From the first element to the last.
fn span_of(layout: &Layout) -> Range<usize> {
    if layout.dims().contains(&0) {
        return 0..0;
    }
    let steps = layout.dims().iter().zip(layout.stride());
    let last: usize = steps.map(|(size, stride)| (size - 1) * stride).sum();
    layout.start_offset()..layout.start_offset() + last + 1
}
