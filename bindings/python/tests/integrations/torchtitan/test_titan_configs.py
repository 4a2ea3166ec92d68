"""Layouts, buckets and configs in one process, on plain tensors."""

import copy
import dataclasses
import json

import numpy as np
import pytest
from support import reference, require, surface
from support.audit import by_matrix

torch, torchtitan = require("torch"), require("torchtitan")

from torch.distributed.tensor import Shard  # noqa: E402
from torchtitan.distributed.flex_shard import (  # noqa: E402
    BlockShard,
    BucketConfig,
    ComputeLayout,
    Owned,
)

import meshmuon.torchtitan  # noqa: E402
from meshmuon.torchtitan import MeshMuon, OptimizersContainer, replace_dist_muon  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:Muon")

IS_0_3 = torchtitan.__version__.startswith("0.3.")
HYPERPARAMETERS = {"lr": 0.1, "weight_decay": 0.0, "adjust_lr_fn": "match_rms_adamw"}


def test_the_names_and_signatures_of_every_release_hold():
    name = "meshmuon.torchtitan@0.3" if IS_0_3 else "meshmuon.torchtitan"
    assert surface.breaks(name, surface.listing(meshmuon.torchtitan)) == []


def blocks(*heights, dim=0):
    if IS_0_3 and len(heights) > 1:
        pytest.skip("torchtitan 0.3 has only blocks of one height")
    return BlockShard(dim, heights[0] if IS_0_3 else heights)


def layout(*shardings):
    return ComputeLayout(dict(zip(("dp_shard", "ep"), shardings, strict=False)))


def config_of(pattern=".*", group=None, options=None, name="MeshMuon", **arguments):
    if IS_0_3:
        from torchtitan.components.optimizer import ParamGroupConfig

        keys = {**HYPERPARAMETERS, **(group or {})}
        return OptimizersContainer.Config(
            param_groups=[
                ParamGroupConfig(pattern=pattern, optimizer_name=name, optimizer_kwargs=keys)
            ],
            optimizer_factory_kwargs_by_name={name: {**arguments, **(options or {})}},
        )
    if name == "DistMuon":
        kind = require("torchtitan.components.optim").DistMuon.Config
    else:
        kind = MeshMuon.Config
        arguments |= {"group": group or {}, "options": options or {}}
    return OptimizersContainer.Config(
        optimizers=[kind(pattern=pattern, **HYPERPARAMETERS, **arguments)]
    )


def build(shape, config=None, **arguments):
    part = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(shape))})
    return (config or config_of(**arguments)).build(model_parts=[part])


def change(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    before = weight.detach().clone()
    weight.grad = torch.from_numpy(reference.random(*weight.shape))
    optimizer.step()
    return (weight.detach() - before).numpy()


@pytest.mark.parametrize(
    ("shape", "heights"),
    [
        ((24, 10), ()),
        ((3, 2, 10, 16), ()),
        ((24, 10), (24,)),
        ((24, 10), (6,)),
        ((24, 10), (4, 4)),
        ((24, 10), (5, 3)),
        ((128 * 12, 10), (8, 4)),
    ],
)
def test_each_block_is_a_matrix_in_a_copy_too(shape, heights):
    sharding = blocks(*heights) if heights else Shard(0) if len(shape) > 2 else Owned()
    (optimizer,) = build(shape, compute_sharding_by_fqn={"w": layout(sharding), "elsewhere": None})
    grad = reference.random(*shape).astype(np.float64)
    ends = np.cumsum(heights * (len(grad) // sum(heights)))[:-1] if heights else []
    expected = -0.1 * np.concatenate([by_matrix(rows) for rows in np.split(grad, ends)])
    for each in (copy.deepcopy(optimizer), optimizer):
        assert reference.error(change(each), expected) < 1e-3


def test_another_rule_and_other_options_resume():
    arguments = {
        "group": {"algorithm": "normuon"},
        "options": {"state_dtype": torch.float32, "timeout": 5},
        "compute_sharding_by_fqn": {"w": layout(blocks(6))},
    }
    first, second = (build((24, 10), **arguments) for _ in range(2))
    change(first.optimizers[0])
    assert first.state_dict()["state.w.variance_neuron"].numel() == 24
    second.load_state_dict(first.state_dict())
    second.model_parts[0].load_state_dict(first.model_parts[0].state_dict())
    assert (change(first.optimizers[0]) == change(second.optimizers[0])).all()


@pytest.mark.parametrize(
    ("shape", "layouts", "message"),
    [
        ((24, 10), {"v": layout(Owned())}, "w: the pattern gives it to Muon, but compute_sharding"),
        ((24, 10), {"w": Owned()}, "w: its compute sharding must be a ComputeLayout"),
        ((24, 10), {"w": layout(blocks(7))}, r"w: its 24 rows are not whole repeats of .*\(7,\)"),
        ((24, 10), {"w": layout(blocks(5, dim=1))}, "w: .* must cut the rows of a matrix"),
        ((2, 4, 4), {"w": layout(blocks(2))}, "w: .* must cut the rows of a matrix"),
        ((24, 10), {"w": layout(blocks(4), blocks(6))}, "w: its layout has different blocks"),
        ((24,), None, "w: Muon needs a matrix"),
    ],
)
def test_a_bad_layout_is_named(shape, layouts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(shape, compute_sharding_by_fqn=layouts)


@pytest.mark.parametrize(
    ("buckets", "found"),
    [
        ([BucketConfig(("v",))], r"\[\]"),
        ([BucketConfig(("w",), "a"), BucketConfig(("*",))], r"\['a', 'bucket_configs\[1\]'\]"),
    ],
)
def test_a_parameter_must_be_in_one_bucket(buckets, found):
    with pytest.raises(
        ValueError, match=f"w: it must be in one of bucket_configs, but is in {found}"
    ):
        build((4, 4), bucket_configs=buckets)


def test_patterns_must_be_sound_and_take_everything():
    with pytest.raises(ValueError, match="'v' matches no parameter on any pipeline stage"):
        build((4, 4), pattern="v")
    with pytest.raises(ValueError, match=r"the optimizer pattern '\(' is bad"):
        build((4, 4), pattern="(")
    parts = [torch.nn.ParameterDict({name: torch.zeros(4, 4)}) for name in "wv"]
    with pytest.raises(ValueError, match="no optimizer pattern matches v"):
        config_of("w").build(model_parts=parts)
    parts[1].requires_grad_(False)
    assert len(config_of("w").build(model_parts=parts)) == 1


def test_the_override_keeps_the_settings_and_needs_a_dist_muon():
    layouts, buckets = {"w": layout(blocks(6))}, [BucketConfig(("*",))]
    arguments = {"compute_sharding_by_fqn": layouts, "bucket_configs": buckets}
    config = replace_dist_muon(config_of(name="DistMuon", **arguments), timeout=5)
    json.dumps(config.to_dict())  # As torchtitan logs it.
    (ours,), (named,) = build((24, 10), config), build((24, 10), **arguments)
    assert isinstance(ours, MeshMuon)
    assert (change(ours) == change(named)).all()
    with pytest.raises(ValueError, match="found no DistMuon"):
        replace_dist_muon(config)


@pytest.mark.skipif(IS_0_3, reason="torchtitan 0.3 has no config for DistMuon")
def test_the_config_has_the_fields_and_defaults_of_dist_muons():
    theirs = require("torchtitan.components.optim").DistMuon.Config
    ours = {field.name: field.default for field in dataclasses.fields(MeshMuon.Config)}
    for field in dataclasses.fields(theirs):
        assert field.default in (ours[field.name], dataclasses.MISSING)
