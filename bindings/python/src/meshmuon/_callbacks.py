"""The Python side of what the library calls back: transports and logs."""

from __future__ import annotations

import atexit
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ._marshal import Choices, capi, new

Message = tuple[int, memoryview]
LogFunction = Callable[[str, str], None]

_LEVELS = Choices.with_prefix("the log level", "MUON_LOG_")
_EXIT_WAIT_MS = 10_000


class Transport(Protocol):
    """Communication that the host lends to a mesh.

    It may also have a method `abort()`, which makes running exchanges return.
    """

    def exchange(
        self, tag: int, sends: Sequence[Message], receives: Sequence[Message], timeout: float, /
    ) -> None:
        """Starts every transfer, each a (peer, bytes) pair, and then waits for them all.

        Transfers match by peer, tag and order. Several threads call this at once, with different
        tags. It raises TimeoutError after `timeout` seconds, and must not use the memory once it
        has returned or raised.
        """


class _Adapter:
    """Turns a transport's exceptions into statuses."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.running: set[int] = set()

    def exchange(
        self, tag: int, sends: list[Message], receives: list[Message], timeout_ms: int
    ) -> tuple[int, str] | None:
        self.running.add(tag)
        try:
            self._transport.exchange(tag, sends, receives, timeout_ms / 1000)
        except BaseException as error:
            timed_out = isinstance(error, TimeoutError)
            status = capi.MUON_ERROR_TIMEOUT if timed_out else capi.MUON_ERROR_TRANSPORT
            message = f"{type(error).__name__}: {error}".replace("\0", " ")
            return status, message.encode(errors="replace").decode()
        finally:
            self.running.discard(tag)
        return None

    def abort(self) -> None:
        if hasattr(self._transport, "abort"):
            self._transport.abort()


class LogSink:
    """Receives a mesh's log lines for as long as something refers to it."""

    _tokens = itertools.count(1)

    def __init__(self, function: LogFunction, desc: Any) -> None:
        if not callable(function):
            raise TypeError(f"log must be a function of a level and a message, not {function!r}")
        self.function = function
        token = next(self._tokens)
        _sinks[token] = self
        capi.lend_log(desc, _dispatch_log, token)


_adapters: weakref.WeakSet[_Adapter] = weakref.WeakSet()
_sinks: weakref.WeakValueDictionary[int, LogSink] = weakref.WeakValueDictionary()


def lend(transport: Transport) -> Any:
    """The `muon_callbacks` of a transport, which lives until the library releases it."""
    if not callable(getattr(transport, "exchange", None)):
        raise TypeError(f"a transport needs an `exchange` method, and {transport!r} has none")
    adapter = _Adapter(transport)
    _adapters.add(adapter)
    callbacks = new(capi.muon_callbacks)
    capi.lend_transport(callbacks, adapter)
    return callbacks


def _dispatch_log(token: int, level: int, message: str) -> None:
    sink = _sinks.get(token)
    if sink is not None:
        sink.function(_LEVELS.name(level), message)


@atexit.register
def _leave_python() -> None:
    """Gets the library's threads out of Python before the interpreter is torn down."""
    capi.close_callbacks(0)
    try:
        for adapter in list(_adapters):
            if adapter.running:
                adapter.abort()
    finally:
        capi.close_callbacks(_EXIT_WAIT_MS)


def _after_fork() -> None:
    _adapters.clear()
    capi.forget_running_callbacks()


os.register_at_fork(after_in_child=_after_fork)
