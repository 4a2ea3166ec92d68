"""One exception for each status of the C library. Each is also the built-in that fits it."""

from __future__ import annotations


class MuonError(RuntimeError):
    """Any failure that the library reports."""

    status = 12


class InvalidArgumentError(MuonError, ValueError):
    """Bad input, on this rank or another. Nothing changed."""

    status = 1


class MismatchError(MuonError, ValueError):
    """Ranks disagree about something that they must share."""

    status = 2


class InvalidStateError(MuonError):
    """The call cannot be made now. Nothing changed."""

    status = 3


class UnavailableError(MuonError):
    """A plugin, driver or device is missing."""

    status = 4


class OutOfMemoryError(MuonError, MemoryError):
    """Memory or threads ran out."""

    status = 5


class TransportError(MuonError):
    """Communication failed, or a peer is gone."""

    status = 7


class PeerTimeoutError(TransportError, TimeoutError):
    """A peer did not answer in time."""

    status = 6


class DeviceError(MuonError):
    """The device reported an error."""

    status = 8


class AbortedError(MuonError):
    """The mesh was aborted, or a running step was closed."""

    status = 9


class FileError(MuonError, OSError):
    """A file could not be read or written."""

    status = 10


class CorruptError(MuonError):
    """A checkpoint is damaged, or has a newer format."""

    status = 11


_BY_STATUS = {error.status: error for error in (*MuonError.__subclasses__(), PeerTimeoutError)}


def error_type(status: int) -> type[MuonError]:
    """The exception that stands for a `muon_status`."""
    return _BY_STATUS.get(status, MuonError)
