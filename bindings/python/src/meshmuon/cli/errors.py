"""What the command reports in one line, without a traceback."""

from __future__ import annotations

import importlib
from typing import Any


class InputError(Exception):
    """Something that the user can mend."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Imports a package that one of meshmuon's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module} ({error}); install it, or meshmuon's extra [{extra}]"
        ) from None


def summary(error: BaseException) -> str:
    """Another library's message, on one short line."""
    return shorten(one_line(error))


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def shorten(text: str) -> str:
    return text if len(text) <= 300 else text[:300] + "..."
