"""A small FSDP1 model, which release 1.0 put on AdamW, and what a run of it saves on two ranks.

saved_by_1_0_under_fsdp1.txt is what this printed under that release. Never regenerate it.
"""

import copy
import pprint

import torch
import torch.distributed as dist
from rerouted import as_literal, values
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from meshmuon.torch import Muon


def start(orig):
    """Layers of one size, so that no shape betrays state that goes to the wrong one."""
    model = nn.Sequential()
    model.embed = nn.Embedding(3, 2)
    model.frozen = nn.Linear(2, 2, bias=False).requires_grad_(False)
    model.hidden = nn.Linear(2, 2)
    model.lm_head = nn.Linear(2, 2)
    for seed, param in enumerate(model.parameters()):
        param.data = values(param, seed)
    units = ModuleWrapPolicy([nn.Linear, nn.Embedding])
    model = FSDP(model, use_orig_params=orig, auto_wrap_policy=units, device_id=torch.device("cpu"))
    return model, Muon.for_model(model, lr=0.05, adamw_lr=0.02)


def step(model, optimizer, seed):
    (model(torch.arange(3)) + seed + dist.get_rank()).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(model):
    """Within this, state dicts are whole on every rank."""
    configs = (fsdp.FullStateDictConfig, fsdp.FullOptimStateDictConfig)
    configs = (config(offload_to_cpu=False, rank0_only=False) for config in configs)
    return FSDP.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, *configs)


def run(orig):
    model, optimizer = start(orig)
    for seed in (1, 2):
        step(model, optimizer, seed)
    own = [None, None]
    dist.all_gather_object(own, optimizer.state_dict())
    with whole(model):
        saved = {"weights": model.state_dict(), "gathered": FSDP.optim_state_dict(model, optimizer)}
        saved = copy.deepcopy({**saved, "own": dict(enumerate(own))})
        for seed in (3, 4):
            step(model, optimizer, seed)
        return as_literal({**saved, "two steps later": model.state_dict()})


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runs = {orig: run(orig) for orig in (False, True)}
    if dist.get_rank() == 0:
        pprint.pp(runs, width=200, compact=True)
