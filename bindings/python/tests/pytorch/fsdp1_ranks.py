"""FSDP1 on gloo ranks: `fsdp1_ranks.py FOLDER RANKS CHECK...`."""

import contextlib
import copy
import itertools
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import flat_training, manual
from support.flat_training import OPTIONS, Reference, assert_same, gpt2, is_matrix, loss_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from meshmuon.torch import Attention, Dion3, MatrixView, Muon, NorMuon, route

FOLDER = Path(sys.argv[1])
BOTH = (True, False)
NORMUON = {"matrices": {"algorithm": "normuon"}}


def wrapped(orig, strategy="FULL_SHARD", model=None, units=(GPT2Block,), **options):
    return FSDP(
        model or gpt2(),
        use_orig_params=orig,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy(units),
        device_id=torch.device("cpu"),
        **options,
    )


def whole(model, grads=False):
    """Joins the shards as FSDP itself does. It cannot gather the gradients of flat parameters."""
    flats = [unit._flat_param for unit in FSDP.fsdp_modules(model)] if grads else []
    kept = [flat.detach().clone() for flat in flats]
    for flat in flats:
        flat.data.copy_(flat.grad)
    with FSDP.summon_full_params(model, writeback=False):
        found = {
            name.replace("_checkpoint_wrapped_module.", ""): param.detach().clone()
            for name, param in model.named_parameters()
        }
    for flat, weights in zip(flats, kept, strict=True):
        flat.data.copy_(weights)
    return found


class Run:
    def __init__(self, model, kind=Muon, **options):
        self.model, self.optimizer = model, kind.for_model(model, **OPTIONS, **options)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, flat_training.schedule)

    def backward(self, micro_batches=1, no_sync=False, scale=lambda loss: loss):
        for micro in range(micro_batches):
            waits = no_sync and micro + 1 < micro_batches
            with self.model.no_sync() if waits else contextlib.nullcontext():
                loss = loss_of(self.model, self.scheduler.last_epoch, micro)
                scale(loss / micro_batches).backward()

    def finish(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def train(self, steps, reference=None, no_sync=False):
        for _ in range(steps):
            before = reference and whole(self.model)
            self.backward(reference.micro_batches if reference else 1, no_sync)
            if reference and reference.clip:
                self.model.clip_grad_norm_(reference.clip)
            self.finish()
            if reference:
                reference.check(before, whole(self.model))
        return whole(self.model)

    def save(self):
        """As FSDP1's manual does, with every tensor whole."""
        with FSDP.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, *FULL):
            states = (self.model.state_dict(), FSDP.optim_state_dict(self.model, self.optimizer))
        return copy.deepcopy((*states, self.scheduler.state_dict()))

    def load(self, saved):
        weights, state, schedule = copy.deepcopy(saved)
        with FSDP.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, *FULL):
            self.model.load_state_dict(weights)
            state = FSDP.optim_state_dict_to_load(self.model, self.optimizer, state)
        self.optimizer.load_state_dict(state)
        self.scheduler.load_state_dict(schedule)
        return self


FULL = (
    torch.distributed.fsdp.FullStateDictConfig(offload_to_cpu=False, rank0_only=False),
    torch.distributed.fsdp.FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=False),
)


def check_for_model_routes_as_it_does_unwrapped():
    expected = Muon.for_model(gpt2(), **OPTIONS).routing()
    for orig in BOTH:
        model = wrapped(orig)
        assert Muon.for_model(model, **OPTIONS).routing() == expected
        loss_of(model, 0)  # The outermost unit stays gathered.
        assert Muon.for_model(model, **OPTIONS).routing() == expected
        routes = route(model)
        assert [r.algorithm == "muon" for r in routes] == [is_matrix(r.name) for r in routes]


def check_each_strategy_follows_fp64():
    for orig, strategy in itertools.product(BOTH, ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")):
        Run(wrapped(orig, strategy)).train(3, Reference())


def check_other_wrappers_change_nothing():
    for orig in BOTH:
        model = wrapped(orig, forward_prefetch=True)
        apply_activation_checkpointing(model, check_fn=lambda each: isinstance(each, GPT2Block))
        run, reference = Run(model), Reference()
        run.train(1, reference)
        run.optimizer.close()
        run.train(1, reference)
        run.load(run.save()).train(1, reference)


def check_a_single_element_trains_and_a_unit_without_gradients_does_not():
    for orig in BOTH:
        layers = nn.ModuleList([nn.Linear(5, 7), nn.Linear(5, 7)])
        layers.gain = nn.Parameter(torch.ones(1))
        layers.forward = lambda x, layers=layers: layers.gain * layers[0](x)
        model = wrapped(orig, model=layers, units=[nn.Linear])
        optimizer = Muon.for_model(model, lr=0.1, views={"*.weight": MatrixView()})
        before = whole(model)
        model(torch.ones(2, 5)).sum().backward()
        optimizer.step()
        changed = [name for name, p in whole(model).items() if not torch.equal(p, before[name])]
        assert changed == ["gain", "0.weight", "0.bias"]


def check_accumulation_and_clipping_follow_fp64():
    for orig, no_sync in itertools.product(BOTH, BOTH):
        Run(wrapped(orig)).train(2, Reference(micro_batches=2, clip=0.5), no_sync)
    for orig in BOTH:
        run, reference = Run(wrapped(orig), max_grad_norm=0.5), Reference(clip=0.5)
        for _ in range(2):
            reference.check(whole(run.model), run.train(1))


def check_mixed_precision_follows_fp64():
    # With use_orig_params, FSDP1 itself fails to keep a tied weight's gradient narrow.
    for orig, narrow_grads in ((True, False), (False, False), (False, True)):
        policy = MixedPrecision(torch.bfloat16, keep_low_precision_grads=narrow_grads)
        run, reference = Run(wrapped(orig, mixed_precision=policy)), Reference()
        for _ in range(2):
            before = whole(run.model)
            run.backward()
            grads = whole(run.model, grads=True)
            run.finish()
            reference.check(before, whole(run.model), grads)


def check_a_scaled_loss_follows_fp64_and_skips_an_overflow():
    for orig in BOTH:
        run, reference = Run(wrapped(orig)), Reference()
        scaler = ShardedGradScaler("cpu", init_scale=1024.0)
        for spoils in (False, True, False):
            before = whole(run.model)
            factor = float("inf") if spoils and dist.get_rank() == 0 else 1.0
            run.backward(scale=lambda loss, s=scaler, factor=factor: s.scale(loss) * factor)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
            if spoils:
                assert_same(whole(run.model), before)
            else:
                run.scheduler.step()
                reference.check(before, whole(run.model))
        assert scaler.get_scale() == 512


def check_frozen_and_ignored_parameters():
    frozen = ("transformer.h.0.mlp.c_fc.weight", "transformer.wpe.weight")
    model = gpt2()
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    run = Run(wrapped(True, model=model))
    run.train(2, Reference(frozen=frozen))
    run.load(run.save())

    # A whole unit, as FSDP1 requires without use_orig_params.
    for orig in BOTH:
        model = gpt2()
        model.transformer.h[1].requires_grad_(False)
        frozen = [name for name, param in model.named_parameters() if not param.requires_grad]
        run, reference = Run(wrapped(orig, model=model)), Reference(frozen=frozen)
        run.train(1, reference)
        assert len(run.optimizer.plans()[0]["params"]) == len(reference.state)
        model.transformer.h[1].requires_grad_(True)
        reference.frozen = ()
        run.train(1, reference)
        run.load(run.save()).train(1, reference)

    # FSDP1 reduces no gradient of an ignored parameter.
    for orig in BOTH:
        model = gpt2()
        ignored = list(model.transformer.h[1].mlp.parameters())
        for param in ignored:
            param.register_hook(averaged)
        run, reference = Run(wrapped(orig, model=model, ignored_states=ignored)), Reference()
        run.train(1, reference)
        run.load(run.save()).train(1, reference)


def averaged(grad):
    grad = grad.clone()
    dist.all_reduce(grad)
    return grad / dist.get_world_size()


def check_any_rule_gives_the_bits_of_one_process():
    half = {"master_weights": True}, {"stochastic_rounding": True}
    cases = [(NorMuon, {}), (Dion3, {}), (Muon, {"matrices": {"algorithm": "adamuon"}})]
    cases += [(Muon, {"views": {"*.c_attn.weight": MatrixView(outputs=(1,), heads=9)}})]
    cases += [(Muon, {**options, "state_dtype": torch.float32}) for options in half]
    for orig, (kind, options) in itertools.product(BOTH, cases):
        dtype = options.get("state_dtype") and torch.bfloat16
        run = Run(wrapped(orig, model=gpt2().to(dtype)), kind, **options)
        twin = Run(gpt2().to(dtype), kind, **options)
        for step in range(3):
            if step == 2:
                run = Run(wrapped(orig, model=gpt2().to(dtype)), kind, **options).load(run.save())
            assert_step_alike(run, twin)


def check_groups_of_ones_own_take_logits():
    heads = Attention("qkv", query_heads=3, head_size=5)
    keys = {"attention": heads, "view": MatrixView(outputs=(1,)), "options": {"qk_threshold": 1}}
    results = []
    for model in (gpt2(), wrapped(True), wrapped(False)):
        fused = [(r.name, r.param) for r in route(model) if r.name.endswith("c_attn.weight")]
        optimizer = Muon([{"params": fused, **keys}], lr=0.0)
        loss_of(model, 0).backward()
        optimizer.step(logits={fused[1][1]: torch.tensor([4.0, 0.5, 9.0])})
        results.append(whole(model))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
    changed = [k for k, p in gpt2().named_parameters() if not torch.equal(p, results[0][k])]
    assert changed == ["transformer.h.1.attn.c_attn.weight"]


def check_every_kind_of_checkpoint_resumes_exactly():
    for orig in BOTH:
        run = Run(wrapped(orig), **NORMUON)
        run.train(2)
        full = run.save()
        own = copy.deepcopy(run.optimizer.state_dict())
        folder = FOLDER / f"dcp.{orig}"
        dcp.save(dict(enumerate_states(run)), checkpoint_id=folder)
        expected = run.train(2)

        assert_same(run.load(full).train(2), expected)
        run.load(full).optimizer.state.clear()
        run.optimizer.load_state_dict(own)
        assert_same(run.train(2), expected)
        assert_same(Run(wrapped(not orig, units=()), **NORMUON).load(full).train(2), expected)

        fresh = Run(wrapped(orig), **NORMUON)
        states = dict(enumerate_states(fresh))
        dcp.load(states, checkpoint_id=folder)
        model, optimizer = states["model"], states["optimizer"]
        set_state_dict(
            fresh.model, fresh.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        fresh.scheduler.load_state_dict(full[2])
        assert_same(fresh.train(2), expected)


def check_a_new_optimizer_is_a_template_for_a_sharded_checkpoint():
    """As accelerate loads one. Stacked matrices are cut between and within their experts."""

    def start(orig):
        torch.manual_seed(0)
        model = nn.Linear(3, 5)
        model.experts = nn.Parameter(torch.randn(4, 5, 3))
        model.forward = lambda x: (model.experts @ x + model.weight @ x + model.bias).tanh().sum()
        model = wrapped(orig, model=model)
        views = {"weight": MatrixView(), "experts": MatrixView(batch=(0,))}
        return model, NorMuon.for_model(model, lr=0.1, views=views)

    def train(model, optimizer):
        for inputs in torch.arange(9.0).view(3, 3).cos():
            model(inputs + dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(model)

    def states(model, optimizer):
        return {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}

    for orig in BOTH:
        first, second, folder = start(orig), start(not orig), FOLDER / f"template.{orig}"
        train(*first)
        with FSDP.state_dict_type(first[0], StateDictType.SHARDED_STATE_DICT):
            dcp.save(states(*first), checkpoint_id=folder)
        with FSDP.state_dict_type(second[0], StateDictType.SHARDED_STATE_DICT):
            dcp.load(loaded := states(*second), checkpoint_id=folder)
            second[0].load_state_dict(loaded["model"])
            second[1].load_state_dict(FSDP.optim_state_dict_to_load(*second, loaded["optimizer"]))
        assert_same(train(*second), train(*first))


def check_state_moves_between_flat_and_plain_models():
    for orig, kind in itertools.product(BOTH, (Muon, NorMuon)):
        run, twin = Run(wrapped(orig), kind), Run(gpt2(), kind)
        run.train(2)
        weights, state, _ = run.save()
        twin.model.load_state_dict(weights)
        twin.optimizer.load_state_dict(state)
        assert_step_alike(run, twin)
        with pytest.raises(ValueError, match="is of flat buffers"):
            twin.optimizer.load_state_dict(run.optimizer.state_dict())

    twin = Run(gpt2())
    twin.train(2)  # On this rank's batches alone.
    saved = [(*get_state_dict(twin.model, twin.optimizer), twin.scheduler.state_dict())]
    dist.broadcast_object_list(saved)
    weights, state, _ = copy.deepcopy(saved[0])
    set_state_dict(twin.model, twin.optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_step_alike(Run(wrapped(True)).load(saved[0]), twin)


def assert_step_alike(run, twin):
    run.backward()
    for name, grad in whole(run.model, grads=True).items():
        twin.model.get_parameter(name).grad = grad
    run.finish()
    twin.finish()
    assert_same(whole(run.model), whole(twin.model))


def enumerate_states(run):
    return zip(("model", "optimizer"), get_state_dict(run.model, run.optimizer), strict=True)


def check_taking_a_state_dict_first_counts_no_step():
    for orig in BOTH:
        run = Run(wrapped(orig))
        get_state_dict(run.model, run.optimizer)
        run.train(2, Reference())


def check_matrices_have_no_variance_in_memory():
    model = gpt2()
    needed = sum(p.numel() for name, p in model.named_parameters() if not is_matrix(name))
    for orig in BOTH:
        run = Run(wrapped(orig))
        run.train(1)
        run.load(run.save()).train(1)
        states = run.optimizer.state.values()
        held = torch.tensor(sum(s["exp_avg_sq"].numel() for s in states if "exp_avg_sq" in s))
        dist.all_reduce(held)
        assert needed <= held < needed + 32  # FSDP1 pads.


def check_what_cannot_work_is_refused():
    for orig in BOTH:
        model = wrapped(orig)
        with pytest.raises(ValueError, match="only the wrapper knows its shape"):
            Muon(model.parameters())
        with pytest.raises(ValueError, match="FSDP1 wrapper outside this module"):
            Muon.for_model(model.module)
        image = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        with pytest.raises(ValueError, match="weight: it is not contiguous"):
            Muon.for_model(wrapped(orig, model=image))

        run, reference = Run(model), Reference()
        run.train(1, reference)
        with pytest.raises(TypeError, match="save its state_dict"):
            copy.deepcopy(run.optimizer)
        saved = run.optimizer.state_dict()
        saved["param_groups"][0]["param_names"] = [
            "another",
            *saved["param_groups"][0]["param_names"],
        ]
        with pytest.raises(ValueError, match="only one side has 'another'"):
            run.optimizer.load_state_dict(saved)
        saved = run.optimizer.state_dict()
        saved["state"][0]["exp_avg"] = torch.zeros(3)
        with pytest.raises(ValueError, match=r"its exp_avg has \(3,\)"):
            run.optimizer.load_state_dict(saved)
        run.train(1, reference)

        with model.no_sync():
            run.backward()
        with pytest.raises(ValueError, match="outside no_sync"):
            run.optimizer.step()

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    sliced = parallelize_module(nn.Linear(4, 6), mesh["tp"], ColwiseParallel())
    with pytest.raises(ValueError, match="one shard of a tensor-parallel weight"):
        Muon.for_model(wrapped(True, model=sliced, device_mesh=mesh["dp"]))

    model = gpt2()
    early = Muon.for_model(model)
    loss_of(wrapped(True, model=model), 0).backward()
    with pytest.raises(ValueError, match="Make the optimizer after wrapping"):
        early.step()


def check_the_manual():
    os.chdir(FOLDER)
    names = manual.run_here("zero.md", only="FSDP1")
    assert "muon" in names["optimizer"].routing()


def check_save():
    run, reference = Run(wrapped(False), **NORMUON), Reference(algorithm="normuon")
    run.train(2, reference)
    saved = run.save()
    if dist.get_rank() == 0:
        torch.save(saved, FOLDER / "two.pt")
        torch.save(reference.state, FOLDER / "reference.pt")


def check_hybrid_sharding_resumes_from_two_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    cases = [(True, "HYBRID_SHARD"), (False, "HYBRID_SHARD"), (True, "_HYBRID_SHARD_ZERO2")]
    for orig, strategy in cases:
        model = wrapped(orig, strategy, device_mesh=mesh)
        # It pays replicas to divide even these small matrices.
        run = Run(model, machine={"flops_per_second": 1e3}, **NORMUON)
        reference = Reference(algorithm="normuon")
        reference.steps, reference.state = (
            2,
            torch.load(FOLDER / "reference.pt", weights_only=False),
        )
        run.load(torch.load(FOLDER / "two.pt")).train(2, reference)
        (plan,) = run.optimizer.plans()
        assert "owner_across_replicas" in {matrix["strategy"] for matrix in plan["matrices"]}


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    flat_training.run_checks(globals())
