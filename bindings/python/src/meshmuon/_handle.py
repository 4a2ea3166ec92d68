"""The lifetime of the library's handles, and waits that Ctrl-C can end."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ._errors import InvalidStateError

T = TypeVar("T")
H = TypeVar("H", bound="Handle")

# Python runs signal handlers between calls, so a wait is cut into slices this long.
SLICE_MS = 50


class Owner:
    """Destroys a C handle when the last reference goes, and only then drops what it borrowed.

    SWIG takes this object in place of the pointer in `this`. So a call in progress holds a
    reference, and no other thread can destroy the handle under it.
    """

    def __init__(self, pointer: Any, destroy: Callable[[Any], None]) -> None:
        self.this = pointer
        self.borrowed: list[Any] = []
        self.pid = os.getpid()
        self._destroy = destroy

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if getpid() == self.pid:
            self._destroy(self.this)


class Handle:
    """An object of the library. It is released by `close()`, a `with` block, or collection."""

    _owner: Owner | None = None

    @property
    def _handle(self) -> Owner:
        name = type(self).__name__
        owner = self._owner
        if owner is None:
            raise InvalidStateError(f"this {name} is closed")
        if owner.pid != os.getpid():
            raise InvalidStateError(
                f"this {name} was made before a fork, and works only in the parent process"
            )
        return owner

    @property
    def closed(self) -> bool:
        return self._owner is None

    def close(self) -> None:
        """Releases the handle. It never waits for a peer, and what was made from it lives on."""
        self._owner = None

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a meshmuon.{type(self).__name__} cannot be copied or pickled")


def interruptibly(call: Callable[[], T], abort: Callable[[], None]) -> T:
    """Makes a blocking collective call. Ctrl-C, or any signal handler that raises, aborts it."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    results: list[T] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        finished.set()

    worker = threading.Thread(target=run, name="meshmuon", daemon=True)
    try:
        worker.start()
    except RuntimeError:  # Python starts no threads while it exits.
        return call()
    try:
        while not finished.wait(SLICE_MS / 1000):
            pass
    except BaseException:
        abort()
        raise
    finally:
        worker.join()
    if errors:
        raise errors.pop()
    return results.pop()
