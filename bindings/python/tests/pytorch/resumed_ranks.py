"""Sharded runs of release 1.0 go on: `resumed_ranks.py FOLDER RANKS CHECK...`."""

import ast
import contextlib
import copy
import itertools
import sys
import warnings
from pathlib import Path

import pytest
import rerouted
import rerouted_fsdp1
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rerouted_fsdp1 import whole
from support import flat_training
from test_rerouting import as_distributed_checkpoint, saved_by_version_1
from test_torch_compatibility import with_tensors
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import distribute_tensor

from meshmuon.torch import Muon

FOLDERS = (Path(sys.argv[1]) / f"checkpoint.{number}" for number in itertools.count())
FULL = StateDictOptions(full_state_dict=True)


def written(saved):
    dcp.save({"optimizer": saved}, checkpoint_id=(folder := next(FOLDERS)))
    return folder


def read(template, folder):
    dcp.load({"optimizer": template}, checkpoint_id=folder)
    return template


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(RuntimeWarning, match=pattern) as caught:
        warnings.filterwarnings("always", "Muon")
        yield
    assert sum(str(each.message).startswith("Muon") for each in caught) == 1


# Ways to load


def directly(model, optimizer, saved):
    optimizer.load_state_dict(saved)


def through_fsdp(model, optimizer, saved):
    with whole(model):
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved))


def into_fsdps_shards(model, optimizer, saved):
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        loaded = read(FSDP.optim_state_dict(model, optimizer), written(saved))
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, loaded))


def from_a_checkpoint(model, optimizer, saved):
    loaded = read(get_optimizer_state_dict(model, optimizer), written(saved))
    set_optimizer_state_dict(model, optimizer, loaded)


def as_a_stateful(model, optimizer, saved):
    read(optimizer, written(saved))


def as_a_whole(model, optimizer, saved):
    set_optimizer_state_dict(model, optimizer, saved, options=FULL)


def from_the_first_rank(model, optimizer, saved):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(model, optimizer, {} if dist.get_rank() else saved, options=options)


def from_the_first_rank_into_state(model, optimizer, saved):
    get_optimizer_state_dict(model, optimizer)
    from_the_first_rank(model, optimizer, saved)


def check_fsdp2_keeps_the_saved_routing():
    mesh = init_device_mesh("cpu", (2,))
    by_name = (from_a_checkpoint, as_a_whole, from_the_first_rank, from_the_first_rank_into_state)
    for load in (*by_name, as_a_stateful):
        stored, model = saved_by_version_1(), rerouted.Model()
        saved = stored["state_dict"]
        model.load_state_dict(stored["weights"])
        optimizer = Muon.for_model(fully_shard(model, mesh=mesh))
        with one_warning("keeps the routing"):
            load(model, optimizer, as_distributed_checkpoint(saved) if load in by_name else saved)
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            param.grad = distribute_tensor(rerouted.values(param, 3), mesh, param.placements)
        optimizer.step()
        weights = {name: param.full_tensor() for name, param in model.named_parameters()}
        torch.testing.assert_close(weights, stored["a step later"], rtol=0, atol=1e-5)


def check_fsdp1_goes_on_with_adamw_in_this_job_and_the_next():
    text = Path(__file__).with_name("saved_by_1_0_under_fsdp1.txt").read_text()
    ways = (directly, through_fsdp, into_fsdps_shards, from_a_checkpoint, as_a_whole)
    for orig, load in itertools.product((False, True), ways):
        stored = with_tensors(ast.literal_eval(text)[orig])
        weights, own, gathered = stored["weights"], stored["own"], stored["gathered"]
        for seed in (3, 4):
            model, optimizer = rerouted_fsdp1.start(orig)
            assert " muon " in optimizer.routing()
            with one_warning("nothing with Muon.* load the weights but not the optimizer"):
                load(model, optimizer, own[dist.get_rank()] if load is directly else gathered)
            assert " muon " not in optimizer.routing()
            with whole(model):
                model.load_state_dict(weights)
                rerouted_fsdp1.step(model, optimizer, seed)
                saved = [(model.state_dict(), FSDP.optim_state_dict(model, optimizer))]
            dist.broadcast_object_list(saved)  # One rank writes the file.
            weights, gathered = copy.deepcopy(saved[0])
            own = {dist.get_rank(): optimizer.state_dict()}
        torch.testing.assert_close(weights, stored["two steps later"], rtol=0, atol=1e-6)


def check_fsdp1_keeps_any_other_routing():
    for orig, load in itertools.product((False, True), (directly, through_fsdp, from_a_checkpoint)):
        (model, _), (twin, resumed) = rerouted_fsdp1.start(orig), rerouted_fsdp1.start(orig)
        optimizer = Muon.for_model(model, lr=0.1, adamw=["frozen.*", "hidden.weight"])
        rerouted_fsdp1.step(model, optimizer, 1)
        with whole(model), whole(twin):
            twin.load_state_dict(model.state_dict())
            gathered = FSDP.optim_state_dict(model, optimizer)
        with one_warning(r"otherwise: frozen\.weight, hidden\.weight\."):
            load(twin, resumed, optimizer.state_dict() if load is directly else gathered)
        rerouted_fsdp1.step(model, optimizer, 2)
        rerouted_fsdp1.step(twin, resumed, 2)
        with whole(model), whole(twin):
            flat_training.assert_same(twin.state_dict(), model.state_dict())


def check_fsdp1_takes_no_master_weight_for_a_moment():
    def start(*adamw, **options):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).bfloat16()
        model = FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))
        return model, Muon.for_model(model, adamw=["2.*", *adamw], **options)

    (model, optimizer), (twin, resumed) = start("0.*", master_weights=True), start()
    model(torch.ones(2, 4).bfloat16()).sum().backward()
    optimizer.step()
    with one_warning("keeps the routing"):
        from_a_checkpoint(twin, resumed, get_optimizer_state_dict(model, optimizer))
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        if param.numel():
            ours, theirs = resumed.state[other]["exp_avg"], optimizer.state[param]["exp_avg"]
            torch.testing.assert_close(ours.bfloat16(), theirs.bfloat16())


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    flat_training.run_checks(globals())
