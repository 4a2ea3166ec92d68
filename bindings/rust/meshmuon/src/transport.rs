//! What the library calls back: the host's own communication, and its log.

use std::ffi::{c_char, c_void};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::time::Duration;
use std::{ptr, slice};

use crate::ffi;
use crate::{sys, Error, ErrorKind, Result};

/// Transfers that must all be started before any is waited for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exchange<'a> {
    /// Transfers match by peer, tag and order.
    pub tag: u32,
    /// A rank, and the bytes for it. At most one for each peer.
    pub sends: Vec<(usize, &'a [u8])>,
    /// A rank, and where its bytes go. At most one for each peer.
    pub receives: Vec<(usize, &'a mut [u8])>,
    /// When to give up, with [`ErrorKind::Timeout`].
    pub timeout: Duration,
}

/// Communication that the host lends to a [mesh](crate::MeshBuilder::build_with_transport).
///
/// It is called from several threads at once, for different tags, and must not call this crate.
/// A panic becomes an [`ErrorKind::Transport`].
pub trait Transport: Send + Sync + 'static {
    /// Carries out an exchange, and returns when it is complete.
    fn exchange(&self, exchange: Exchange<'_>) -> Result<()>;

    /// Makes running exchanges return.
    fn abort(&self) {}
}

/// The library owns the transport from here on, and drops it through `release`.
pub(crate) fn callbacks<T: Transport>(transport: T) -> Result<sys::muon_callbacks> {
    Ok(filled!(sys::muon_callbacks {
        exchange: Some(exchange::<T>),
        abort: Some(abort::<T>),
        release: Some(release::<T>),
        user: Box::into_raw(Box::new(transport)).cast(),
    }))
}

unsafe extern "C" fn exchange<T: Transport>(
    user: *mut c_void,
    raw: *const sys::muon_exchange,
) -> sys::muon_status {
    // SAFETY: `user` came from `callbacks`. The library lends the exchange and its buffers for this
    // call, and no receive overlaps another buffer.
    let (transport, raw, exchange) = unsafe {
        let raw = &*raw;
        let send = |m: &sys::muon_message| {
            (
                m.peer as usize,
                slice::from_raw_parts(m.data.cast(), m.bytes as usize),
            )
        };
        let receive = |m: &sys::muon_message| {
            (
                m.peer as usize,
                slice::from_raw_parts_mut(m.data.cast(), m.bytes as usize),
            )
        };
        let exchange = Exchange {
            tag: raw.tag as u32,
            sends: ffi::slice(raw.sends, raw.num_sends)
                .iter()
                .map(send)
                .collect(),
            receives: ffi::slice(raw.receives, raw.num_receives)
                .iter()
                .map(receive)
                .collect(),
            timeout: Duration::from_millis(raw.timeout_ms.max(0) as u64),
        };
        (&*user.cast::<T>(), raw, exchange)
    };
    let panicked = |_| Err(Error::new(ErrorKind::Transport, "the transport panicked"));
    let result = catch_unwind(AssertUnwindSafe(|| transport.exchange(exchange)));
    let Err(error) = result.unwrap_or_else(panicked) else {
        return sys::MUON_OK;
    };
    if !raw.error.is_null() && raw.error_capacity > 0 {
        let length = error.message().len().min(raw.error_capacity as usize - 1);
        // SAFETY: the message and its terminator fit the capacity.
        unsafe {
            ptr::copy_nonoverlapping(error.message().as_ptr().cast(), raw.error, length);
            raw.error.add(length).write(0);
        }
    }
    match error.kind() {
        ErrorKind::Timeout => sys::MUON_ERROR_TIMEOUT,
        _ => sys::MUON_ERROR_TRANSPORT,
    }
}

/// A panic must not unwind into C, and these callbacks have no way to report one.
fn without_unwinding(callback: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(callback));
}

unsafe extern "C" fn abort<T: Transport>(user: *mut c_void) {
    // SAFETY: `user` came from `callbacks`, and has not been released.
    without_unwinding(|| unsafe { &*user.cast::<T>() }.abort());
}

unsafe extern "C" fn release<T: Transport>(user: *mut c_void) {
    // SAFETY: `user` came from `callbacks`, and the library releases it once.
    without_unwinding(|| drop(unsafe { Box::from_raw(user.cast::<T>()) }));
}

c_enum! {
    /// How much a log line matters.
    #[derive(PartialOrd, Ord)]
    LogLevel {
        /// A skipped step or parameter.
        Warning = MUON_LOG_WARNING,
        /// The plan, and the choice of kernels.
        Info = MUON_LOG_INFO,
        /// What each step ran, and how long it took.
        Debug = MUON_LOG_DEBUG,
    }
}

type LogFn = dyn Fn(LogLevel, &str) + Send + Sync;

/// Each handle that descends from a mesh shares its logger, which so outlives them all.
pub(crate) struct Logger(pub(crate) Box<LogFn>);

impl std::fmt::Debug for Logger {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Logger")
    }
}

pub(crate) unsafe extern "C" fn log(user: *mut c_void, level: i32, message: *const c_char) {
    // SAFETY: `user` is a live `Logger`, and `message` a C string.
    let (logger, message) = unsafe { (&*user.cast::<Logger>(), ffi::string(message)) };
    without_unwinding(|| (logger.0)(LogLevel::from_raw(level), &message));
}
