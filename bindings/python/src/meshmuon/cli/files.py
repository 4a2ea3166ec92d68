"""Reads small files as people save them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import InputError

_MAX_JSON_BYTES = 256 << 20


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Names what a failed download leaves in place of a file that begins with `start`."""
    start = start.lstrip().lower()
    if not start:
        raise InputError(f"{path} is empty")
    if start.startswith(b"version ") and b"git-lfs" in start:
        raise InputError(
            f"{path} is a Git LFS pointer; run `git lfs pull`, or give the config.json"
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page; download the raw file instead")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    with path.open("rb") as file:
        data = file.read(_MAX_JSON_BYTES + 1)
    if len(data) > _MAX_JSON_BYTES:
        raise InputError(f"{path} is too large for a config, and is not a safetensors file")
    refuse_placeholder(path, data[:1024])

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result and result[key] != value:
                raise InputError(f"{path} gives {key!r} twice, as {result[key]!r} and {value!r}")
            result[key] = value
        return result

    try:
        content = json.loads(data, object_pairs_hook=without_conflicts)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not Unicode text (byte {error.start}); save it as UTF-8"
        ) from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}{_hint(error)}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def _hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    if not after:
        return "; the file is cut short"
    if after.startswith(("//", "/*", "#")):
        return "; remove the comment"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "; remove the comma before it"
    return f", at {after.splitlines()[0][:30]!r}"
