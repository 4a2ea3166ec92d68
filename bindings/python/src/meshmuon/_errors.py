"""One exception for each status of the C library. Each is also the built-in that fits it."""

from __future__ import annotations

from ._marshal import capi


class MuonError(RuntimeError):
    """Any failure that the library reports."""


class InvalidArgumentError(MuonError, ValueError):
    """Bad input, on this rank or another. Nothing changed."""


class MismatchError(MuonError, ValueError):
    """Ranks disagree about something that they must share."""


class InvalidStateError(MuonError):
    """The call cannot be made now. Nothing changed."""


class UnavailableError(MuonError):
    """A plugin, driver or device is missing, or a checkpoint needs a newer library."""


class OutOfMemoryError(MuonError, MemoryError):
    """Memory or threads ran out."""


class TransportError(MuonError):
    """Communication failed, or a peer is gone."""


class PeerTimeoutError(TransportError, TimeoutError):
    """A peer did not answer in time."""


class DeviceError(MuonError):
    """The device reported an error."""


class AbortedError(MuonError):
    """The mesh was aborted, or a running step was closed."""


class FileError(MuonError, OSError):
    """A file could not be read or written."""


class CorruptError(MuonError):
    """A checkpoint is damaged."""


_BY_STATUS = {
    capi.MUON_ERROR_INVALID_ARGUMENT: InvalidArgumentError,
    capi.MUON_ERROR_MISMATCH: MismatchError,
    capi.MUON_ERROR_INVALID_STATE: InvalidStateError,
    capi.MUON_ERROR_UNAVAILABLE: UnavailableError,
    capi.MUON_ERROR_OUT_OF_MEMORY: OutOfMemoryError,
    capi.MUON_ERROR_TIMEOUT: PeerTimeoutError,
    capi.MUON_ERROR_TRANSPORT: TransportError,
    capi.MUON_ERROR_DEVICE: DeviceError,
    capi.MUON_ERROR_ABORTED: AbortedError,
    capi.MUON_ERROR_IO: FileError,
    capi.MUON_ERROR_CORRUPT: CorruptError,
}


def error_type(status: int) -> type[MuonError]:
    """The exception that stands for a `muon_status`. The extension calls this."""
    return _BY_STATUS.get(status, MuonError)
