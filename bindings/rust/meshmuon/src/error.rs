use std::fmt;

use crate::{ffi, sys};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

c_enum! {
    /// The kind of an [`Error`].
    ErrorKind {
        /// Bad input, on this rank or another. Nothing changed.
        InvalidArgument = MUON_ERROR_INVALID_ARGUMENT,
        /// Ranks disagree about something that they must share.
        Mismatch = MUON_ERROR_MISMATCH,
        /// The call cannot be made now. Nothing changed.
        InvalidState = MUON_ERROR_INVALID_STATE,
        /// The library, a newer version of it, a plugin, a driver or a device is needed.
        Unavailable = MUON_ERROR_UNAVAILABLE,
        /// Memory or threads ran out.
        OutOfMemory = MUON_ERROR_OUT_OF_MEMORY,
        /// A peer did not answer in time.
        Timeout = MUON_ERROR_TIMEOUT,
        /// Communication failed, or a peer is gone.
        Transport = MUON_ERROR_TRANSPORT,
        /// The device reported an error.
        Device = MUON_ERROR_DEVICE,
        /// The mesh was aborted, or a running step was abandoned.
        Aborted = MUON_ERROR_ABORTED,
        /// A file could not be read or written.
        Io = MUON_ERROR_IO,
        /// A checkpoint is damaged.
        Corrupt = MUON_ERROR_CORRUPT,
        /// A fault in the library.
        Internal = MUON_ERROR_INTERNAL,
    }
}

/// A failed call. Its message names the parameter, the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the caller's own, such as a [`Transport`](crate::Transport) returns.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Must follow the call directly, because the message belongs to the thread's latest failure.
pub(crate) fn check(status: sys::muon_status) -> Result<()> {
    if status == sys::MUON_OK {
        return Ok(());
    }
    let kind = ErrorKind::from_raw(status);
    // SAFETY: the message is valid until this thread's next failure, and is copied here.
    let mut message = unsafe { ffi::string(sys::muon_last_error()) };
    if let ErrorKind::Unknown(_) = kind {
        // SAFETY: the function returns a static string.
        let name = unsafe { ffi::string(sys::muon_status_name(status)) };
        message = format!("{name}: {message}");
    }
    Err(Error::new(kind, message))
}
