"""Stands in for the GPU, and for Transformer Engine's kernels, which Megatron takes for granted."""

import collections
import contextlib
import types
from unittest import mock

import torch
import torch.distributed as dist


def _is_cuda(value):
    named = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
    return named or type(value) is int


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    """Megatron allocates on "cuda", and tells a tensor's dtype by its CUDA type name."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if _is_cuda(value) else value for value in args]
        result = func(*args, **kwargs)
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


class Idle(contextlib.nullcontext):
    """A stream or an event, on a device where everything has already happened."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        return Idle


class LatentAttention(torch.nn.Module):
    """Megatron's own attention cannot take keys and values of different widths."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, *args, **kwargs):
        inputs = [tensor.permute(1, 2, 0, 3) for tensor in (query, key, value)]
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return output.permute(2, 0, 1, 3).flatten(2)


def use_latent_attention(block_spec):
    from megatron.core.transformer import multi_latent_attention

    for name in ("QuantizedTensor", "TELinear"):  # Transformer Engine's types, which nothing has.
        setattr(multi_latent_attention, name, ())
    for layer in block_spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = LatentAttention


def _adam_state_dict(adam):
    """To load a checkpoint, Megatron reads a step count that only the fused Adam has so early."""
    if not adam.state:
        for param in (param for group in adam.param_groups for param in group["params"]):
            moments = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
            adam.state[param] = {"step": torch.tensor(0.0), **moments}
    return torch.optim.Optimizer.state_dict(adam)


def _all_to_all(
    output,
    input,
    output_split_sizes=None,
    input_split_sizes=None,
    *,
    real=dist.all_to_all_single,
    **more,
):
    """Megatron turns the sizes into lists only if they were on a GPU."""
    given = (output_split_sizes, input_split_sizes)
    return real(output, input, *[s if s is None else list(map(int, s)) for s in given], **more)


def _all_gather(outputs, input, group=None, *, real=dist.all_gather, **more):
    """NCCL gathers tensors of different sizes, and gloo does not."""
    if all(output.shape == input.shape for output in outputs):
        return real(outputs, input, group=group, **more)
    outputs[dist.get_rank(group)].copy_(input)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)
    return Idle()


def _constant(value):
    return lambda *args, **kwargs: value


@contextlib.contextmanager
def without_a_gpu():
    generator = torch.Generator()
    card = types.SimpleNamespace(name="none", major=9, minor=0, total_memory=1 << 30)
    values = {
        **dict.fromkeys(("synchronize", "set_device", "empty_cache", "_lazy_init")),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "device_memory_used"), 0),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
        "memory_stats": collections.defaultdict(int),
        "reset_peak_memory_stats": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "get_device_properties": card,
    }
    functions = {
        **{name: _constant(value) for name, value in values.items()},
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream", "default_stream"), Idle),
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda *args, **kwargs: generator.get_state(),
        "set_rng_state": lambda state, *args: generator.set_state(state),
    }
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch.cuda.random, "get_rng_state", functions["get_rng_state"]),
        mock.patch.multiple(torch.cuda.nvtx, range_push=Idle, range_pop=Idle),
        mock.patch.object(torch._C, "_accelerator_emptyHostCache", Idle, create=True),
        mock.patch.object(torch.optim.AdamW, "state_dict", _adam_state_dict),
        mock.patch.object(dist, "all_to_all_single", _all_to_all),
        mock.patch.object(dist, "all_gather", _all_gather),
        CudaIsCpu(),
    ):
        yield
