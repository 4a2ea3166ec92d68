//! Locks many of candle's tensors at once.

use std::time::Duration;

use candle_core::op::BackpropOp;
use candle_core::{Result, Storage, Tensor};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// What guards a tensor's memory during a call.
pub(super) enum Lock<'a> {
    /// The tensor's own lock, so the call works in place.
    Own(&'a RwLock<Storage>),
    /// A lock on a copy, for candle 0.11.0, which gives no way to a tensor's own.
    OnCopy(RwLock<Storage>),
}

/// What `storage_and_layout` returns, whose type changed in candle 0.11.1.
trait Guard<'a> {
    fn lock(&self) -> Option<&'a RwLock<Storage>>;
}

impl<'a> Guard<'a> for RwLockReadGuard<'a, Storage> {
    fn lock(&self) -> Option<&'a RwLock<Storage>> {
        Some(Self::rwlock(self))
    }
}

impl<'a> Guard<'a> for std::sync::RwLockReadGuard<'a, Storage> {
    fn lock(&self) -> Option<&'a RwLock<Storage>> {
        None
    }
}

impl<'a> Lock<'a> {
    pub(super) fn of(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(match Guard::lock(&storage) {
            Some(lock) => Self::Own(lock),
            None => Self::OnCopy(RwLock::new(storage.try_clone(layout)?)),
        })
    }

    /// Gives `tensor` what was written. It is dense and fills its memory, as a variable does.
    pub(super) fn write_back(self, tensor: &Tensor) -> Result<()> {
        let Self::OnCopy(copy) = self else {
            return Ok(());
        };
        let len = tensor.elem_count();
        let values = Tensor::from_storage(copy.into_inner(), len, BackpropOp::none(), false);
        tensor.flatten_all()?.slice_set(&values, 0, 0)
    }

    fn get(&self) -> &RwLock<Storage> {
        match self {
            Self::Own(lock) => lock,
            Self::OnCopy(lock) => lock,
        }
    }
}

/// candle locks an operation's operands in no fixed order, so another thread may hold one of these
/// while it waits for one that this thread has. Letting go of all of them ends that deadlock.
pub(super) fn lock_all<'a>(
    written: &'a [Lock<'_>],
    read: &'a [Lock<'_>],
) -> (
    Vec<RwLockWriteGuard<'a, Storage>>,
    Vec<RwLockReadGuard<'a, Storage>>,
) {
    let attempt = |patience| {
        let write = |lock: &'a Lock<'_>| lock.get().try_write_for(patience);
        let share = |lock: &'a Lock<'_>| lock.get().try_read_recursive_for(patience);
        Some((
            written.iter().map(write).collect::<Option<_>>()?,
            read.iter().map(share).collect::<Option<_>>()?,
        ))
    };
    let mut patience = Duration::from_millis(1);
    loop {
        if let Some(guards) = attempt(patience) {
            return guards;
        }
        patience = Duration::from_secs(1).min(2 * patience);
    }
}
