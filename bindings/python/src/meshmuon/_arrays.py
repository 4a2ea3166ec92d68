"""Borrows arrays without a copy, and lends the library's own."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._marshal import capi, read_numbers

# A list with an array or None for each parameter, or a mapping from names or indices to arrays.
Arrays = Sequence[Any] | Mapping[Any, Any]

_DLPACK_CUDA = 2
_LEGACY_DEFAULT_STREAM = 1


def stream_address(stream: Any) -> int:
    """A `cudaStream_t`, from None, an address, or a PyTorch or CuPy stream."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream or 0)


def cuda_index(array: Any) -> int | None:
    """The GPU that holds an array, or None."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind == _DLPACK_CUDA else None


def _export(stream: int, array: Any) -> Any:
    """What `TensorTable` can read of an array that is no plain buffer, or None."""
    if isinstance(array, np.ndarray):
        if array.dtype.name != "bfloat16":
            raise TypeError(f"an array is {array.dtype}; use float32, bfloat16 or float16")
        return array.view(np.uint16), capi.MUON_DTYPE_BF16
    if not hasattr(array, "__dlpack__"):
        return None
    if getattr(array, "requires_grad", False):
        array = array.detach()
    options = {} if cuda_index(array) is None else {"stream": stream or _LEGACY_DEFAULT_STREAM}
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return array.__dlpack__(**options)


def new_table(device: str, names: Sequence[str], stream: int) -> Any:
    """An empty `TensorTable` for arrays on "cpu" or "cuda:N"."""
    kind, _, index = device.partition(":")
    value = capi.MUON_DEVICE_CUDA if kind == "cuda" else capi.MUON_DEVICE_CPU
    return capi.TensorTable(
        value, int(index or 0), stream, names, functools.partial(_export, stream)
    )


def workspace_address(workspace: Any, device: str) -> int:
    """Where a dense, writable array of any element type starts."""
    if hasattr(workspace, "data_ptr"):
        place, address = str(workspace.device), workspace.data_ptr()
        usable = workspace.is_contiguous()
    elif hasattr(workspace, "__cuda_array_interface__"):
        interface = workspace.__cuda_array_interface__
        place, address = f"cuda:{cuda_index(workspace)}", interface["data"][0]
        usable = interface.get("strides") is None
    else:
        workspace = np.asarray(memoryview(workspace))
        place, address = "cpu", workspace.ctypes.data
        usable = workspace.flags.c_contiguous and workspace.flags.writeable
    if place != device or not usable:
        raise ValueError(f"the workspace must be dense, writable and on {device}")
    return int(address)


class _Lent:
    """The library's memory, which stays alive as long as this object does."""

    def __init__(self, owner: object, attribute: str, interface: dict[str, Any]) -> None:
        self._owner = owner
        setattr(self, attribute, interface)


def lend_state(tensor: Any, device: str, owner: object) -> Any:
    """A NumPy array over a dense `muon_tensor`, or on a GPU a `__cuda_array_interface__`."""
    shape = read_numbers("q", tensor.shape, tensor.ndim)
    typestr = {capi.MUON_DTYPE_F16: "<f2", capi.MUON_DTYPE_BF16: "<u2"}.get(tensor.dtype, "<f4")
    interface = {"shape": shape, "typestr": typestr, "data": (tensor.data, False), "version": 3}
    if device != "cpu":
        return _Lent(owner, "__cuda_array_interface__", interface)
    if tensor.data:
        array = np.asarray(_Lent(owner, "__array_interface__", interface))
    else:
        array = np.empty(shape, typestr)
    if tensor.dtype != capi.MUON_DTYPE_BF16:
        return array
    try:
        import ml_dtypes
    except ImportError:
        return array
    return array.view(ml_dtypes.bfloat16)
