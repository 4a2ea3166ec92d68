"""Times a whole step beside torch.optim.Muon, after checking that the two agree.

Both take turns on the same bf16 weights and gradients, with the same coefficients and five steps.
PyTorch iterates in bf16, and MeshMuon in its default precision. Each figure is a median.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

import meshmuon.torch

Shape = tuple[int, int]
Step = Callable[[], object]

LLAMA_LAYER = 2 * [(4096, 4096)] + 2 * [(1024, 4096)] + 2 * [(14336, 4096)] + [(4096, 14336)]
# A layer's shapes, and how many layers.
WORKLOADS = {"llama3-8b": (LLAMA_LAYER, 32), "small-many": ([(64, 512), (128, 128)], 256)}
LR, DECAY, MOMENTUM = 0.02, 0.1, 0.95
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The distance between two bf16 iterations on Gaussian matrices is about 0.01.
TOLERANCE = 0.05
HOST_LIMIT_MS = 1.0


def parameters(shapes: list[Shape], dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [
        torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes
    ]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def batched_pytorch(params: list[torch.Tensor]) -> Step:
    """The best that plain PyTorch does with small matrices: stacks of one shape, in one graph."""
    stacks = []
    for shape in dict.fromkeys(param.shape for param in params):
        members = [param for param in params if param.shape == shape]
        grads = torch.stack([member.grad for member in members if member.grad is not None])
        stacks.append((torch.stack(members).detach(), grads, torch.zeros_like(grads)))

    def step() -> list[torch.Tensor]:
        a, b, c = COEFFICIENTS
        for weights, grads, momenta in stacks:
            momenta.lerp_(grads, 1 - MOMENTUM)
            x = grads.lerp(momenta, MOMENTUM).bfloat16()
            x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            weights.mul_(1 - LR * DECAY).add_(x, alpha=-LR)
        return [weights for weights, _, _ in stacks]

    return step


def captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    # The graph does not keep its tensors alive, but `step` does.
    def replay(_kept: Step = step) -> None:
        graph.replay()

    return replay


def contenders(params: list[torch.Tensor], graphs: bool) -> dict[str, Step]:
    ours = meshmuon.torch.Muon(params, LR, DECAY, MOMENTUM, cuda_graph=graphs)
    return {"ours": ours.step, "torch": torch.optim.Muon(params, LR, DECAY, MOMENTUM).step}


def disagreement(shapes: list[Shape], device: str, batched: bool) -> float:
    """The largest relative distance of a first update from torch.optim.Muon's."""
    results = {}
    for name in ("ours", "torch"):
        params = parameters(shapes, torch.float32, device)
        contenders(params, device == "cuda")[name]()
        results[name] = [param.detach() for param in params]
    pairs = list(zip(results["ours"], results["torch"], strict=True))
    if batched:
        stacks = batched_pytorch(parameters(shapes, torch.float32, device))()
        assert isinstance(stacks, list)
        pairs += zip([stack[0] for stack in stacks], results["torch"], strict=True)
    distances = torch.stack([(one - other).norm() / other.norm() for one, other in pairs])
    return float(distances.max())


def medians(steps: dict[str, Step], rounds: int, device: str) -> dict[str, tuple[float, float]]:
    """For each, the milliseconds until its step is done, and until the call returns."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    warm_up = 2
    for _ in range(warm_up + rounds):
        for name, step in steps.items():
            wait()
            start = time.perf_counter()
            step()
            returned = time.perf_counter()
            wait()
            times[name].append((time.perf_counter() - start, returned - start))
    return {
        name: (
            1e3 * statistics.median(done for done, _ in pairs[warm_up:]),
            1e3 * statistics.median(host for _, host in pairs[warm_up:]),
        )
        for name, pairs in times.items()
    }


def layers_that_fit(shapes: list[Shape], device: str) -> int:
    if device != "cuda":
        return sys.maxsize
    torch.cuda.empty_cache()
    # Weights, gradients and two momenta, beside room for workspaces.
    layer_bytes = 4 * 2 * sum(rows * columns for rows, columns in shapes)
    return max(1, (int(torch.cuda.mem_get_info()[0]) - (8 << 30)) // layer_bytes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--must", type=float, default=0, help="the ratio over the fastest peer")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divides sides and layers, for a trial"
    )
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("SKIPPED: PyTorch finds no GPU")
        return 77

    full_shapes, all_layers = WORKLOADS[options.workload]
    shapes = [(rows // options.shrink, columns // options.shrink) for rows, columns in full_shapes]
    small = options.workload == "small-many"
    distance = disagreement(shapes, options.device, small)
    if not distance < TOLERANCE:
        print(f"the updates differ from torch.optim.Muon's by {distance:.3g}")
        return 1

    layers = min(max(1, all_layers // options.shrink), layers_that_fit(shapes, options.device))
    params = parameters(shapes * layers, torch.bfloat16, options.device)
    steps = contenders(params, on_gpu)
    if small:
        steps["batched"] = captured(batched_pytorch(params)) if on_gpu else batched_pytorch(params)
    times = medians(steps, 15 if small else 5, options.device)

    ours, host = times.pop("ours")
    peers = [f"{done / ours:.2f}x {name} ({done:.1f} ms)" for name, (done, _) in times.items()]
    parts = [f"{ours:.2f} ms", *peers, f"host {host:.2f} ms", f"distance {distance:.3f}"]
    if layers != all_layers:
        parts.append(f"{layers} of {all_layers} layers")
    missed = []
    if min(done for done, _ in times.values()) / ours < options.must:
        missed.append(f"under {options.must}x")
    if on_gpu and host > HOST_LIMIT_MS:
        parts.append(f"host time is over {HOST_LIMIT_MS} ms")
    print(", ".join([*missed, *parts, torch.cuda.get_device_name() if on_gpu else "CPU"]))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
