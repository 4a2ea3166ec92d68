"""Small PyTorch runs, which releases stored after two steps, and their four steps in fp64.

A run never changes once a release has stored it.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from meshmuon.torch import Dion2, Dion3, MatrixView, Muon, NorMuon
from support import reference

LR, DECAY, BETAS = 0.05, 0.1, (0.8, 0.7)
BEFORE, AFTER = (1, 2), (3, 4)


def values(name, shape, step):
    """The weights at step 0, and then the gradients. No generator of a framework is involved."""
    angles = np.arange(np.prod(shape)) ** 2 * (1 + step / 7) + sum(name.encode())
    return np.sin(angles).reshape(shape) * (step or 0.1)


class Model(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.first, self.second = (nn.MultiheadAttention(4, 2, bias=False) for _ in range(2))
        self.norm = nn.LayerNorm(4, bias=False)
        self.lm_head = nn.Linear(4, 5, bias=False)
        self.lm_head.weight = self.embed.weight
        for name, param in self.named_parameters():
            param.data = torch.from_numpy(values(name, param.shape, 0)).to(dtype)

    def forward(self, step):
        """A loss whose gradients are `values`."""
        weights = {name: operator.attrgetter(name)(self) for name in NAMES}
        return sum((w * w.new_tensor(values(n, w.shape, step))).sum() for n, w in weights.items())


SHAPES = {name: tuple(param.shape) for name, param in Model().named_parameters()}
NAMES = EMBED, QKV, OUT, QKV_2, OUT_2, NORM = tuple(SHAPES)


@dataclasses.dataclass(frozen=True)
class Run:
    """`make(model)` gives the optimizer, and `blank(model)` one that must learn from its state.

    `rules` has the reference of each parameter that trains, and `thaws` the first step of each one
    that starts frozen.
    """

    make: Callable
    blank: Callable
    rules: dict
    thaws: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    max_grad_norm: float = np.inf
    tolerance: float = 1e-3

    def model(self):
        model = Model(self.dtype)
        for name in self.thaws:
            model.get_parameter(name).requires_grad_(False)
        return model

    def trained_at(self, step):
        return [name for name in self.rules if step >= self.thaws.get(name, 0)]

    def take_steps(self, optimizer, params, steps):
        for step in steps:
            for name in self.trained_at(step):
                param = params[name].requires_grad_()
                param.grad = param.new_tensor(values(name, param.shape, step))
            optimizer.step()
            optimizer.zero_grad()

    def expected(self, name, steps):
        grads = []
        for step in steps:
            found = {each: values(each, SHAPES[each], step) for each in self.trained_at(step)}
            norm = np.sqrt(sum(np.sum(grad**2) for grad in found.values()))
            grads += [found[name] * min(1, self.max_grad_norm / norm)] if name in found else []
        return self.rules[name](values(name, SHAPES[name], 0), grads)

    def errors(self, optimizer, params):
        """Of each parameter's change in the steps after the stored ones."""
        before = {name: params[name].detach().double().numpy() for name in self.rules}
        self.take_steps(optimizer, params, AFTER)
        return {
            name: reference.error(
                params[name].detach().double().numpy() - before[name],
                self.expected(name, BEFORE + AFTER) - self.expected(name, BEFORE),
            )
            for name in self.rules
        }


def in_thirds(rule):
    def by_part(weight, grads):
        parts = zip(*(np.split(each, 3) for each in (weight, *grads)), strict=True)
        return np.concatenate([rule(start, history) for start, *history in parts])

    return by_part


def variant(algorithm, **options):
    return functools.partial(reference.variant, algorithm, lr=LR, weight_decay=DECAY, **options)


def elementwise(rule, **options):
    return functools.partial(rule, **{"lr": LR, "weight_decay": DECAY, "betas": BETAS, **options})


def grouped(kind, groups, **options):
    """A maker of the optimizer with one group for each name, which has these keys."""

    def make(model):
        named = [{"params": [(n, model.get_parameter(n))], **keys} for n, keys in groups.items()]
        return kind(named, **options)

    return make


def only_algorithms(groups):
    return {
        name: {key: keys[key] for key in keys if key == "algorithm"}
        for name, keys in groups.items()
    }


def of_dions_class(kind, **options):
    jordan = {"options": {"coefficients": "jordan", "norm_factor": 0.0, "scale": "shape"}}
    groups = {
        OUT: {"cautious_wd": True, **jordan},
        QKV: {"num_heads": 3, **jordan},
        EMBED: {"algorithm": "adamw"},
        NORM: {"algorithm": "lion"},
    }
    algorithm = kind.__name__.lower()
    return Run(
        grouped(kind, groups, lr=LR, weight_decay=DECAY, betas=BETAS, **options),
        grouped(kind, only_algorithms(groups)),
        {
            OUT: variant(algorithm, cautious=True),
            QKV: in_thirds(variant(algorithm)),
            EMBED: elementwise(reference.adamw),
            NORM: elementwise(reference.lion),
        },
    )


def of_muons_groups():
    algorithms = {EMBED: "normuon", QKV: "adamuon", QKV_2: "dion2", OUT: "dion3"}
    keys = {"beta2": 0.9, "options": {"momentum_form": "sum", "fraction": 0.5}}
    groups = {name: {"algorithm": each, **keys} for name, each in algorithms.items()}
    del groups[QKV_2]["beta2"]
    groups[NORM] = {"algorithm": "lion", "betas": BETAS}
    return Run(
        grouped(Muon, groups, lr=LR, weight_decay=DECAY, nesterov=False),
        grouped(Muon, only_algorithms(groups)),
        {name: variant(each) for name, each in algorithms.items()}
        | {NORM: elementwise(reference.lion)},
    )


MUON = functools.partial(reference.muon, lr=LR, weight_decay=DECAY, scale=reference.adamw_scale)
ROUTED = {
    **dict.fromkeys((QKV, QKV_2), in_thirds(MUON)),
    **dict.fromkeys((OUT, OUT_2), MUON),
    EMBED: elementwise(reference.adamw, lr=LR / 2),
    NORM: elementwise(reference.adamw, lr=LR / 2, weight_decay=0),
}


def for_model(**options):
    rates = {"lr": LR, "adamw_lr": LR / 2, "betas": BETAS, "weight_decay": DECAY}
    return functools.partial(Muon.for_model, **rates, **options)


def with_settings(**options):
    """A state dict holds none of these but the seed."""
    settings = {"stochastic_rounding": True, "state_dtype": torch.float32, "max_grad_norm": 4.0}
    settings |= {"offload_state": True, "no_cuda_graph": True, "machine": {"ranks_per_node": 1}}
    views = {QKV: MatrixView(heads=3)}
    return grouped(Muon, {QKV: {}, OUT: {}}, views=views, **settings, **options)


RUNS = {
    "normuon": of_dions_class(NorMuon, muon_beta2=0.9),
    "dion2": of_dions_class(Dion2, fraction=0.5),
    "dion3": of_dions_class(Dion3, fraction=0.5, muon_beta2=0.9),
    "algorithms": of_muons_groups(),
    "fused": Run(for_model(split_fused="projection"), Muon.for_model, ROUTED),
    # One joins a group like itself, two are guests in groups that differ, and one still waits.
    "frozen": Run(
        for_model(split_fused="projection"),
        functools.partial(Muon.for_model, split_fused="projection"),
        ROUTED,
        {OUT_2: 2, QKV: 2, NORM: 2, QKV_2: 4},
    ),
    "settings": Run(
        with_settings(lr=LR, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw", rounding_seed=7),
        with_settings(),
        {QKV: ROUTED[QKV], OUT: MUON},
        dtype=torch.bfloat16,
        max_grad_norm=4.0,
        tolerance=3e-2,
    ),
}
# FSDP1 has no place for a neuron's variance, which so goes with the groups.
NORMUON = {"algorithm": "normuon", "beta2": 0.9, "options": {"momentum_form": "sum"}}
GATHERED = Run(
    for_model(matrices=NORMUON, nesterov=False, adjust_lr_fn="original"),
    functools.partial(Muon.for_model, matrices={"algorithm": "normuon"}),
    ROUTED | dict.fromkeys((QKV, OUT, QKV_2, OUT_2), variant("normuon")),
)
