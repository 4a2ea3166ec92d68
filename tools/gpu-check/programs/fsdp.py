"""Trains under FSDP2 with meshmuon.torch, and holds each update to fp64. Run as each rank."""

import argparse
import math
import os
import sys

import torch
import torch.distributed as dist
from common import error, newton_schulz, parse
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from meshmuon.torch import Muon

# Some don't divide by the ranks.
SIDES = [(256, 1027), (1027, 256), (256, 256), (256, 256), (512, 129), (129, 67)]
LR, MOMENTUM = 0.02, 0.95
LIMITS = {torch.float32: 1e-3, torch.float16: 2e-2}
# The simplest comes first, so that a failure tells a fault of the graphs from any other.
GPU_RUNS = [
    (torch.float32, "no graph"),
    (torch.float32, "default"),
    (torch.float16, "default"),
    (torch.float16, "whole graph"),
]


def whole(tensor: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.full_tensor().detach().double()


def worst_error(mesh: DeviceMesh, precision: torch.dtype, graphs: str) -> float:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sides, bias=False, device=mesh.device_type) for sides in SIDES]
    for layer in layers:
        fully_shard(layer, mesh=mesh)
    params = [layer.weight for layer in layers]
    # Small buckets, so that transfers and products overlap.
    optimizer = Muon(
        params,
        LR,
        0,
        MOMENTUM,
        precision=precision,
        cuda_graph=graphs == "whole graph",
        no_cuda_graph=graphs == "no graph",
        bucket_bytes=1 << 18,
    )

    torch.manual_seed(1 + dist.get_rank())
    momenta = [torch.zeros_like(whole(param)) for param in params]
    errors = []
    for _ in range(3):
        # Each layer has a loss of its own, so that its gradient has full rank and a tight limit.
        for layer in layers:
            outputs = layer(torch.randn(1024, layer.in_features, device=mesh.device_type))
            outputs.backward(torch.randn_like(outputs))
        before = [(whole(param), whole(param.grad)) for param in params]
        optimizer.step()
        optimizer.zero_grad()
        for param, (weight, grad), momentum in zip(params, before, momenta, strict=True):
            momentum.lerp_(grad, 1 - MOMENTUM)
            scale = math.sqrt(max(1, grad.shape[0] / grad.shape[1]))
            expected = -LR * scale * newton_schulz(grad.lerp(momentum, MOMENTUM))
            after = whole(param)
            errors.append(error(after - weight, expected))
            first_ranks = after.contiguous().clone()
            dist.broadcast(first_ranks, 0)
            if not torch.equal(after, first_ranks):
                sys.exit("Failed: replicas differ")
    return max(errors)


def main() -> None:
    device = parse(argparse.ArgumentParser(description=__doc__)).device
    on_gpu = device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    size = dist.get_world_size()
    meshes = {"FSDP": init_device_mesh(device, (size,))}
    if size > 1:
        meshes["HSDP"] = init_device_mesh(device, (size, 1), mesh_dim_names=("replicate", "shard"))
    runs = [(precision, graphs) for precision, graphs in GPU_RUNS if on_gpu or graphs == "default"]
    for name, mesh in meshes.items():
        for precision, graphs in runs:
            found = worst_error(mesh, precision, graphs)
            case = f"{name}, {precision}, {graphs}: off by {found:.1e}"
            print(case)
            if found > LIMITS[precision]:
                sys.exit(f"Failed: {case}")
    backend = dist.get_backend()
    dist.destroy_process_group()
    print(f"Passed: {' and '.join(meshes)} on {size} over {backend}, {len(runs)} runs each")


if __name__ == "__main__":
    main()
