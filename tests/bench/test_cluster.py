"""What the plan promises on clusters, by its cost model, for seeded meshes of whole nodes."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from meshmuon import Mesh, Optimizer, Param, Replicate, Shard
from tools.bench.cluster import (
    LLAMA_8B,
    LLAMA_70B,
    RANKS_PER_NODE,
    SCHEMES,
    TABLE,
    Job,
    largest_workspace,
    most_traffic,
)

MOST_RANKS = 4096


def replica_counts(shards):
    return [r for r in range(1, MOST_RANKS // shards + 1) if r * shards % RANKS_PER_NODE == 0]


def random_job(seed):
    draw = random.Random(seed)
    scheme = ("ddp", "fsdp", "hsdp", "hsdp x tp")[seed % 4]
    model = LLAMA_8B if scheme == "ddp" else draw.choice([LLAMA_8B, LLAMA_70B])
    tp = draw.choice([2, 4, 8]) if scheme == "hsdp x tp" else 1
    fewest = 16 if model is LLAMA_70B else 8 if scheme == "fsdp" else 2
    sizes = [1, 2, 4, *range(8, 264, 8), 320, 448, 512, 576, 1024, 4096]
    most = MOST_RANKS if scheme == "fsdp" else MOST_RANKS // 2
    shard = 1 if scheme == "ddp" else draw.choice([s for s in sizes if fewest <= s * tp <= most])
    counts = replica_counts(shard * tp)
    # Small counts are as likely as large ones.
    replicate = 1 if scheme == "fsdp" else counts[int(len(counts) ** draw.random()) - 1]
    return Job(model, replicate, shard, tp)


# Replicas that no good team size divides, and ranks that own one large matrix or two small ones.
AWKWARD = [Job(LLAMA_8B, replicate, 8) for replicate in (11, 14, 23)]
AWKWARD += [
    Job(LLAMA_8B, 11, 16),
    Job(LLAMA_8B, 1, 136),
    Job(LLAMA_70B, 1, 80),
    Job(LLAMA_70B, 1, 448),
]
JOBS = TABLE + AWKWARD + [random_job(seed) for seed in range(24)]
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.model.name} {job}")


@each_job
def test_traffic_and_workspace_do_not_grow_with_the_replicas(job):
    model, shards, plan = job.model, job.shard * job.tp, job.plan()
    needed = model.result_bytes
    if shards > 1:
        needed = 2 * model.result_bytes / shards + 4 * model.matrix_bytes
    assert most_traffic(plan) <= 1.25 * needed
    legs = ("gather_bytes", "scatter_bytes", "share_bytes")
    assert sum(bucket[leg] for bucket in plan["buckets"] for leg in legs) <= 1.25 * needed
    assert largest_workspace(plan) <= (4e9 if model is LLAMA_8B else 8e9)


@each_job
def test_no_other_scheme_is_quicker(job):
    seconds = job.seconds()
    for scheme in SCHEMES:
        assert seconds <= job.seconds(scheme), scheme


@each_job
def test_more_replicas_add_at_most_a_tenth(job):
    fewer = [r for r in replica_counts(job.shard * job.tp) if r < job.replicate]
    chosen = set(fewer[:4] + fewer[-1:] + [r for r in fewer if r in (4, 8, 16, 32, 64)])
    seconds = job.seconds()
    for replicate in chosen:
        assert seconds <= 1.1 * replace(job, replicate=replicate).seconds(), replicate


@each_job
def test_a_cap_of_twice_the_minimum_costs_at_most_half_again(job):
    assert job.seconds(max_workspace_bytes=2 * job.least_workspace()) <= 1.5 * job.seconds()


def test_8b_under_hsdp_on_4096_gpus_is_modelled_at_under_50_ms():
    assert Job(LLAMA_8B, 512, 8).seconds() < 0.050


@pytest.mark.parametrize("job", [Job(LLAMA_8B, 64), Job(LLAMA_8B, 1, 64), Job(LLAMA_70B, 8, 16)])
def test_a_cap_is_kept_and_costs_time_gradually(job):
    least = job.least_workspace()
    seconds = []
    for tenths in range(10, 21):
        cap = least * tenths // 10
        with Optimizer(job.params(), mesh=job.mesh(), max_workspace_bytes=cap) as optimizer:
            assert largest_workspace(optimizer.plan()) <= cap
            seconds.append(optimizer.info.modelled_seconds)
    assert all(looser <= 1.05 * tighter for tighter, looser in pairwise(seconds))
    if job.shard > 1:
        assert any(1.2 * seconds[-1] < each < 0.8 * seconds[0] for each in seconds)
    else:  # With no room to share results, each rank does all the work, and nothing waits.
        assert seconds[0] == pytest.approx(job.seconds("per_replica"))


@each_job
def test_an_owner_of_several_large_matrices_gets_them_in_several_buckets(job):
    plan = job.plan()
    largest = max(matrix["flops"] for matrix in plan["matrices"])
    if max(rank["flops"] for rank in plan["ranks"]) > 1.5 * largest:
        assert len(plan["buckets"]) > 1
    else:  # One bucket, at best, unless it is no quicker.
        assert plan["modelled_seconds"] <= job.seconds(bucket_bytes=128 << 20)


@pytest.mark.parametrize("job", [Job(LLAMA_8B, 64), Job(LLAMA_8B, 1, 64), Job(LLAMA_8B, 4, 8)])
@pytest.mark.parametrize("limit", [1, 40 << 20, 300 << 20])
def test_an_owner_has_one_matrix_of_a_bucket_or_stays_within_the_limit(job, limit):
    with Optimizer(job.params(), mesh=job.mesh(), bucket_bytes=limit) as optimizer:
        matrices = optimizer.plan()["matrices"]
    owned = {}
    for matrix in matrices:
        sizes = owned.setdefault((matrix["bucket"], matrix["owner_rank"]), [])
        sizes.append(2 * matrix["rows"] * matrix["columns"])
    assert all(len(sizes) == 1 or sum(sizes) <= limit for sizes in owned.values())


def test_owners_are_spread_over_the_nodes():
    owners = [matrix["owner_rank"] for matrix in Job(LLAMA_8B, 1, 512).plan()["matrices"]]
    on_node = [sum(owner // RANKS_PER_NODE == node for owner in owners) for node in range(64)]
    assert max(on_node) - min(on_node) <= 1


def plan_of_one_matrix(axes, placements, **machine):
    mesh = Mesh.plan_only(axes, flops_per_second=1e9, latency_seconds=1e-3, **machine)
    with Optimizer([Param("w", (400, 1000), placements, strategy="owner")], mesh=mesh) as optimizer:
        return optimizer.plan()


def test_the_modelled_time_is_what_one_gets_by_hand():
    plan = plan_of_one_matrix(
        {"replicate": 2, "shard": 4},
        [Replicate(), Shard(0)],
        ranks_per_node=2,
        intra_node_bandwidth=4e6,
        inter_node_bandwidth=1e6,
    )
    piece = 100 * 1000 * 4
    # The owner gets a piece from its own node, and two from the next.
    exchange = piece / 4e6 + 2 * piece / 1e6 + 1e-3
    share = piece / 1e6 + 1e-3
    work = plan["matrices"][0]["flops"] / 1e9
    assert plan["modelled_seconds"] == pytest.approx(2 * exchange + work + share)
    assert [rank["bytes_sent"] // piece for rank in plan["ranks"]] == [4, 2, 2, 2, 0, 0, 0, 0]


def test_replicas_divide_the_work_as_far_as_the_links_pay():
    def dividing(**machine):
        mesh = Mesh.plan_only({"outer": 4, "inner": 6}, device="cuda", **machine)
        params = [Param(str(index), (4096, 14336)) for index in range(96)]
        with Optimizer(params, mesh=mesh) as optimizer:
            return max(bucket["replicas"] for bucket in optimizer.plan()["buckets"])

    assert dividing(ranks_per_node=24, intra_node_bandwidth=1e14) == 24
    assert dividing(ranks_per_node=6, inter_node_bandwidth=1e8) == 6
    assert dividing(ranks_per_node=1, inter_node_bandwidth=1e8) == 1
    # The fast axis need not be the last.
    assert dividing(bandwidths={"outer": 1e12, "inner": 1e8}) == 4
