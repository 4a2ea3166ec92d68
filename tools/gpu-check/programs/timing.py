"""Times a whole step beside its peers: step() with step(), and graph with graph.

All take turns on the same bf16 weights and gradients, with the same coefficients and five steps,
once each has given the right update. PyTorch iterates in bf16, gram-newton-schulz in fp16, and
MeshMuon in its default precision. With --switch-goal, MeshMuon then runs Polar Switch beside the
same peers. Each figure is a median. Speed does not change the exit status.
"""

import argparse
import gc
import importlib
import importlib.util
import json
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch
from common import COEFFICIENTS, STEPS, error, newton_schulz, parse, polar_switch

import meshmuon.torch

Shape = tuple[int, int]
Step = Callable[[], object]
Iteration = Callable[[torch.Tensor], torch.Tensor]

LLAMA_LAYER = 2 * [(4096, 4096)] + 2 * [(1024, 4096)] + 2 * [(14336, 4096)] + [(4096, 14336)]
# A layer's shapes, and how many layers.
WORKLOADS = {"llama3-8b": (LLAMA_LAYER, 32), "small-many": ([(64, 512), (128, 128)], 256)}
# What divides the sides and the layers in a rehearsal.
SHRINK = {"llama3-8b": 64, "small-many": 4}
LR, DECAY, MOMENTUM = 0.02, 0.1, 0.95
# A bf16 iteration on Gaussian matrices is off by about 0.01.
TOLERANCE = 0.05


def scale_of(shape: torch.Size) -> float:
    return math.sqrt(max(1, shape[-2] / shape[-1]))


class Model:
    """The matrices of each shape are one stack, which a batched peer takes without a copy."""

    def __init__(self, shapes: list[Shape], device: str) -> None:
        torch.manual_seed(0)
        self.stacks = []
        self.params = []
        for shape, count in Counter(shapes).items():
            grads = torch.randn(count, *shape, dtype=torch.bfloat16, device=device)
            self.stacks.append((torch.zeros_like(grads), grads))
            for weight, grad in zip(*self.stacks[-1], strict=True):
                self.params.append(torch.nn.Parameter(weight))
                self.params[-1].grad = grad
        self._expected: dict[Iteration, list[torch.Tensor]] = {}

    def error_of(self, step: Step, iteration: Iteration) -> float:
        """Of the first and the last matrix of each shape."""
        # The gradients stay the same, and so does the momentum's direction.
        if iteration not in self._expected:
            self._expected[iteration] = [
                (-LR * scale_of(grads.shape) * iteration(grads[[0, -1]])).float()
                for _, grads in self.stacks
            ]
        for weights, _ in self.stacks:
            weights.zero_()
        step()
        pairs = zip(self.stacks, self._expected[iteration], strict=True)
        return max(error(weights[[0, -1]], expected) for (weights, _), expected in pairs)


def batched_pytorch(model: Model) -> Step:
    """The best that plain PyTorch does with small matrices."""
    momenta = [torch.zeros_like(grads) for _, grads in model.stacks]

    def step() -> None:
        for (weights, grads), momentum in zip(model.stacks, momenta, strict=True):
            momentum.lerp_(grads, 1 - MOMENTUM)
            update = newton_schulz(grads.lerp(momentum, MOMENTUM), torch.bfloat16)
            weights.mul_(1 - LR * DECAY).add_(update, alpha=-LR * scale_of(grads.shape))

    return step


def gram_newton_schulz(model: Model, on_gpu: bool) -> dict[str, Step]:
    kernels = on_gpu and importlib.util.find_spec("quack") is not None
    optimizer = importlib.import_module("gram_newton_schulz").Muon(
        model.params,
        lr=LR,
        weight_decay=DECAY,
        momentum=MOMENTUM,
        adjust_lr=lambda lr, shape: lr * scale_of(shape),
        ns_coefficients=[COEFFICIENTS] * STEPS,
        ns_use_kernels=kernels,
        gram_newton_schulz_restart_iterations=[2],
    )
    return {"gram-newton-schulz" + ("" if kernels else " without quack"): optimizer.step}


def captured(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def compare(
    model: Model,
    mode: str,
    ours: Step,
    peers: dict[str, Step],
    goal: float,
    iteration: Iteration = newton_schulz,
) -> float:
    """Prints a line for each peer, and returns our update's error."""
    steps = {"MeshMuon": ours, **peers}
    ours()  # From its second step on it replays a graph, and that is what is timed.
    errors = {"MeshMuon": model.error_of(ours, iteration)}
    errors |= {name: model.error_of(step, newton_schulz) for name, step in peers.items()}
    for name, found in errors.items():
        if found > TOLERANCE:
            sys.exit(f"Failed: the {mode} update of {name} is off by {found:.3g}")

    wait = torch.cuda.synchronize if model.params[0].is_cuda else lambda: None
    done: dict[str, list[float]] = {name: [] for name in steps}
    returned: dict[str, list[float]] = {name: [] for name in steps}
    # Five rounds, and more while they are quick.
    while len(done["MeshMuon"]) < 5 or sum(map(sum, done.values())) < 500:
        for name, step in steps.items():
            wait()
            start = time.perf_counter()
            step()
            returned[name].append(1e3 * (time.perf_counter() - start))
            wait()
            done[name].append(1e3 * (time.perf_counter() - start))
    medians = {name: statistics.median(times) for name, times in done.items()}
    fastest = min(peers, key=medians.__getitem__)
    for name in peers:
        line = {"mode": mode, "peer": name, "goal": goal if name == fastest else 0}
        line |= {"ours_ms": medians["MeshMuon"], "peer_ms": medians[name]}
        print("TIMING", json.dumps({**line, "host_ms": statistics.median(returned["MeshMuon"])}))
    return errors["MeshMuon"]


def compare_graphs(
    model: Model, mode: str, ours: meshmuon.torch.Muon, peers: dict[str, Step], goal: float
) -> float:
    ours.prepare_graph()
    replay = captured(ours.step)
    graphs = {name: captured(step) for name, step in peers.items()}
    return compare(model, mode, replay, graphs, goal)


def layers_that_fit(shapes: list[Shape], copies: int) -> int:
    layer_bytes = copies * 2 * sum(rows * columns for rows, columns in shapes)
    return max(1, (int(torch.cuda.mem_get_info()[0]) - (12 << 30)) // layer_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--goal", type=float, default=0, help="the ratio over the fastest peer")
    parser.add_argument("--switch-goal", type=float, help="the same with Polar Switch; 0 for none")
    parser.add_argument("--gram", action="store_true", help="the peer is gram-newton-schulz")
    options = parse(parser)
    on_gpu = options.device == "cuda"

    shapes, all_layers = WORKLOADS[options.workload]
    if on_gpu:
        # Weights, gradients and two momenta; gram-newton-schulz also copies whole stacks.
        layers = min(all_layers, layers_that_fit(shapes, 9 if options.gram else 4))
    else:
        shrink = SHRINK[options.workload]
        shapes = [(rows // shrink, columns // shrink) for rows, columns in shapes]
        layers = max(1, all_layers // shrink)
    model = Model(shapes * layers, options.device)
    part = "" if layers == all_layers else f", {layers} of {all_layers} layers"
    if options.gram:
        peers = gram_newton_schulz(model, on_gpu)
    else:
        peers = {"torch.optim.Muon": torch.optim.Muon(model.params, LR, DECAY, MOMENTUM).step}
        if options.workload == "small-many":
            peers["batched PyTorch"] = batched_pytorch(model)

    ours = meshmuon.torch.Muon(model.params, LR, DECAY, MOMENTUM)
    errors = [compare(model, f"step{part}", ours.step, peers, options.goal)]
    # gram-newton-schulz makes graphs of its own, as our step does.
    if on_gpu and not options.gram:
        errors.append(compare_graphs(model, f"graph{part}", ours, peers, options.goal))
    if options.switch_goal is not None:
        del ours  # To make room for the next one's momentum.
        gc.collect()
        ours = meshmuon.torch.Muon(
            model.params, LR, DECAY, MOMENTUM, ns_coefficients="polar_switch"
        )
        mode = f"Polar Switch{part}"
        errors.append(compare(model, mode, ours.step, peers, options.switch_goal, polar_switch))
    print(f"Passed: the timed updates are within {max(errors):.1e} of fp64")


if __name__ == "__main__":
    main()
