"""Resumes what MeshMuon 1.0 saved under this Megatron, and takes the step that 1.0 took next.

Runs on two gloo ranks. With the argument `write`, and MeshMuon 1.0 on the path, it made the samples
in megatron_muon/version-1. They stand for what users have, so neither they nor this model change.
"""

import io
import sys
import tarfile
import tempfile
from pathlib import Path

import megatron.core.optimizer
import megatron.core.optimizer.muon
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, ParamKey
from megatron.core.transformer import MegatronModule, TransformerConfig

import meshmuon.megatron
from support import TESTS
from support.megatron_gpu import without_a_gpu
from support.megatron_jobs import release
from support.megatron_model import as_in_the_training_loop, parallel, train, weights

SAMPLE = TESTS / f"megatron_muon/version-1/megatron-0.{release()}.tar.xz"
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# As the training loop gives it with --optimizer dist_muon. The second numbers the tensors' names.
METADATA = {"chained_optim_avoid_prefix": True}
if release() >= 18:
    METADATA["distrib_optim_sharding_type"] = "dp_reshardable"
# Of one shape, so that only their values tell a state that has gone to the wrong weight.
MATRICES = ("first", "second", "third", "experts_0", "experts_1", "embedding")


class Model(MegatronModule):
    """It has all four links of 1.0's chain. Since 0.18, Megatron orders Adam's groups otherwise."""

    def __init__(self, dtype, matrices):
        super().__init__(TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1))
        shapes = dict.fromkeys(matrices, (6, 4))
        shapes |= {"kernel": (2, 3, 4), "bias": (4,), "other_bias": (4,), "experts_bias": (4,)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.randn(shape).to(dtype)))
            getattr(self, name).allreduce = "experts" not in name
        self.embedding.is_embedding_or_output_parameter = True


def make(dtype, entry, matrices=MATRICES):
    """`entry` is a config's name, or "layer_wise" for that flag, or "loop" for it in that loop."""
    if entry == "loop":
        with as_in_the_training_loop():
            return make(dtype, "layer_wise", matrices)
    model = Model(dtype, matrices)
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(model.config, ddp, model)
    name = "muon" if entry == "layer_wise" else entry
    config = OptimizerConfig(optimizer=name, lr=0.02, min_lr=0.0, bf16=dtype == torch.bfloat16)
    overrides = {
        ParamKey(name="*embedding"): {"max_lr": 0.01, "min_lr": 0.001, "wd_mult": 0.5},
        ParamKey(name="*bias"): {"wd_mult": 0.0},
    }
    if entry == "layer_wise" and release() <= 17:
        build = megatron.core.optimizer.muon.get_megatron_muon_optimizer
        return model, build(config, [model], overrides, layer_wise_distributed_optimizer=True)
    config.use_layer_wise_distributed_optimizer = entry == "layer_wise"
    return model, megatron.core.optimizer.get_megatron_optimizer(config, [model], overrides)


def sharded(model, optimizer, **options):
    state = model.module.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
    own = optimizer.sharded_state_dict(state, metadata=METADATA, **options)
    return {"model": state, "optimizer": own}


def write():
    for name, dtype in DTYPES.items():
        torch.manual_seed(0)
        model, optimizer = make(dtype, "layer_wise")
        train(model, optimizer)
        Path(name).mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(sharded(model, optimizer), name)
        state = copied({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()})
        state |= {"change": train(model, optimizer, [3]), "next": weights(model)}
        if dist.get_rank() == 0:
            torch.save(state, f"{name}.pt")
    if dist.get_rank() == 0:
        with tarfile.open(SAMPLE, "x:xz") as archive:
            for name in DTYPES:
                archive.add(name)
                archive.add(f"{name}.pt")


def copied(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


def assert_resumes(model, optimizer, state, expected):
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    train(model, optimizer, [3])
    # A layer-wise rank has master weights only for its share, and the rest in bf16.
    for name, weight in weights(model).items():
        error = (weight - expected["next"][name]).norm()
        exact = weight.dtype == torch.float32
        assert error <= (1e-3 * expected["change"][name] if exact else 2**-8 * weight).norm(), name


def check_one_replicas_state_dict(model, optimizer, fresh, divided):
    """A script may save on one replica and load on all. That resumes, or every replica refuses."""
    saved = [copied({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()})]
    dist.broadcast_object_list(saved)
    if divided:
        with pytest.raises(ValueError, match="one replica's share"):
            fresh[1].load_state_dict(saved[0]["optimizer"])
    else:
        expected = {"change": train(model, optimizer, [3]), "next": weights(model)}
        assert_resumes(*fresh, saved[0], expected)


def check_entry(folder, name, entry):
    expected = torch.load(folder / f"{name}.pt")
    assert_resumes(*make(DTYPES[name], entry), copied(expected), expected)

    model, optimizer = make(DTYPES[name], entry)
    template = sharded(model, optimizer, is_loading=True)
    if entry == "dist_muon":
        state, *mismatches = dist_checkpointing.load(
            template, f"{folder / name}", strict="return_all"
        )
        assert not any(mismatches)
    else:
        state = dist_checkpointing.load(template, f"{folder / name}")
    assert_resumes(model, optimizer, state, expected)

    divided = entry == "loop" and name == "bf16" and release() <= 20
    held = sum(len(group["params"]) for group in optimizer.param_groups)
    assert (held < len(expected["next"])) == divided
    check_one_replicas_state_dict(model, optimizer, make(DTYPES[name], entry), divided)
    if entry in ("layer_wise", "loop"):
        optimizer.save_state_dict_to_file(folder / "own.pt")
        optimizer.load_state_dict_from_file(folder / "own.pt")
        _, smaller = make(DTYPES[name], entry, MATRICES[1:])
        with pytest.raises(ValueError, match="a group of 3 parameters where this model has 2"):
            smaller.load_state_dict(copied(expected["optimizer"]))


def check():
    with tempfile.TemporaryDirectory() as folder, parallel(tp=1):
        with tarfile.open(SAMPLE) as archive:
            archive.extractall(folder, filter="data")
        for name in DTYPES:
            for entry in ("loop", "layer_wise", "dist_muon", "muon"):
                check_entry(Path(folder), name, entry)


def main():
    dist.init_process_group("gloo")
    meshmuon.megatron.install()
    with without_a_gpu():
        if sys.argv[1:] == ["write"]:
            with parallel(tp=1):
                write()
        else:
            check()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
