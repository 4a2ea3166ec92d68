"""Marks what a package makes public."""

from __future__ import annotations

import inspect
import sys


def publish(package: str) -> None:
    """Makes the package the home of the classes in its `__all__`.

    Pickles and tracebacks then name `meshmuon.MatrixView`, not a private module that may move.
    """
    module = sys.modules[package]
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, type) and value.__module__.startswith(f"{package}._"):
            # Config libraries read these, and would look their names up in the new home.
            value.__annotations__ = inspect.get_annotations(value, eval_str=True)
            value.__module__ = package
