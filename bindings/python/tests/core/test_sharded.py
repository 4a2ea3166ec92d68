import sys

import numpy as np
import pytest
from support import ROOT, manual, on_threads, python, require_mpi, run
from support.reference import random

import meshmuon
from meshmuon import (
    Box,
    BucketConfig,
    Flat,
    Mesh,
    Optimizer,
    Owned,
    Param,
    Replicate,
    Shard,
    StridedShard,
)

SHAPE = (10, 14)
WEIGHT, GRAD = random(*SHAPE), random(*SHAPE, seed=1)
NOTHING = np.empty((0, 0), np.float32)


def alone(steps=1):
    weight, optimizer = WEIGHT.copy(), Optimizer([Param("w", SHAPE)])
    for _ in range(steps):
        optimizer.step([weight], [GRAD])
    return weight


def rows(array, mesh):
    return np.split(array, [5])[mesh.rank].copy()


@pytest.mark.parametrize(
    ("layout", "cut"),
    [
        ({"placements": [Replicate()]}, lambda x, rank: x),
        ({"placements": [Shard(0)]}, lambda x, rank: x[4 * rank : 4 * rank + 4]),
        ({"placements": {"dp": Shard(-1)}}, lambda x, rank: x[:, 5 * rank : 5 * rank + 5]),
        (
            {"placements": [StridedShard(0, 2)]},
            lambda x, rank: x[[[0, 1, 5, 6], [2, 3, 7, 8], [4, 9]][rank]],
        ),
        ({"placements": [Owned(2)]}, lambda x, rank: x if rank == 2 else NOTHING),
        (
            {"placements": [Flat([0, 17, 17, 140])]},
            lambda x, rank: np.split(x.ravel(), [17, 17])[rank],
        ),
        (
            {"boxes": [Box(2, (0, 0), (3, 14)), Box(0, (3, 0), (7, 14))]},
            lambda x, rank: [x[3:], NOTHING, x[:3]][rank],
        ),
    ],
)
def test_every_placement_gives_the_bits_of_one_rank(layout, cut):
    def body(mesh):
        weight = cut(WEIGHT, mesh.rank).copy()
        optimizer = Optimizer([Param("w", SHAPE, **layout)], mesh=mesh)
        assert optimizer.param_info("w").local_elements == weight.size
        optimizer.step([weight], [cut(GRAD, mesh.rank)])
        return weight

    for rank, weight in enumerate(on_threads({"dp": 3}, body)):
        np.testing.assert_array_equal(weight, cut(alone(), rank))


def test_meshes_select_flatten_and_reshape():
    mesh = Mesh.plan_only({"pp": 2, "dp": 3, "tp": 4}, rank=17)
    assert mesh.coordinates == {"pp": 1, "dp": 1, "tp": 1}
    assert mesh.select("dp").root_ranks == (13, 17, 21)
    assert mesh.flatten("dp", "tp", into="stage").coordinates == {"pp": 1, "stage": 5}
    backwards = mesh.reshape({"ep": 8, "edp": 3}, ranks=range(23, -1, -1), bandwidths={"ep": 1e9})
    assert (backwards.rank, backwards.axes) == (6, {"ep": 8, "edp": 3})
    with pytest.raises(meshmuon.InvalidArgumentError, match="cp"):
        mesh.select("cp")


def test_a_large_job_is_planned_but_not_stepped():
    params = [Param(f"layers.{index}", (1024, 4096), [Shard(0)]) for index in range(64)]
    optimizer = Optimizer(params, mesh=Mesh.plan_only({"shard": 64}, rank=3, device="cuda"))
    assert [optimizer.rank_info(rank).num_matrices for rank in range(64)] == [1] * 64
    info = optimizer.param_info("layers.5")
    assert (info.local_shape, info.boxes) == ((16, 4096), (Box(3, (48, 0), (16, 4096)),))
    matrix = optimizer.matrix_info(info.matrices[0])
    assert (matrix.rows, matrix.columns, matrix.strategy) == (1024, 4096, "owner")
    assert len(optimizer.plan()["ranks"]) == optimizer.info.num_ranks == 64
    with pytest.raises(meshmuon.MuonError, match="plan"):
        optimizer.step()


def test_bucket_configs_choose_meshes_and_owners():
    params = [Param(name, SHAPE, {"dp": Shard(0)}) for name in ("attn.q", "attn.k", "mlp.up")]
    configs = [
        BucketConfig("mlp.*", name="mlp"),
        BucketConfig(["*.q", "*.k"], name="attention", axes="dp", owners={"*.k": 1}),
    ]
    optimizer = Optimizer(params, mesh=Mesh.plan_only({"dp": 2, "tp": 2}), buckets=configs)
    mlp, attention = optimizer.buckets()
    assert (mlp.name, mlp.params, mlp.ranks) == ("mlp", ("mlp.up",), (0, 1, 2, 3))
    assert (attention.params, attention.ranks) == (("attn.q", "attn.k"), (0, 2))
    matrix = optimizer.matrix_info(optimizer.param_info("attn.k").matrices[0])
    assert (matrix.owner, matrix.owner_rank) == (1, 2)


def two_buckets(mesh):
    params = [Param(name, SHAPE, [Shard(0)]) for name in "ab"]
    return Optimizer(params, mesh=mesh, buckets=[BucketConfig("a"), BucketConfig("b")])


def test_buckets_are_handed_over_early_in_any_order():
    def body(mesh):
        optimizer = two_buckets(mesh)
        weights = {name: rows(WEIGHT, mesh) for name in "ab"}
        with optimizer.begin(early=True) as step:
            assert not step.done()
            with pytest.raises(meshmuon.MuonError, match="bucket"):
                step.wait()
            for bucket in optimizer.buckets()[:: 1 if mesh.rank else -1]:
                step.submit(bucket, weights, {bucket.params[0]: rows(GRAD, mesh)})
            assert step.wait().num_updated == 2
        return weights

    first, second = on_threads({"dp": 2}, body)
    for name in "ab":
        np.testing.assert_array_equal(np.concatenate([first[name], second[name]]), alone())


def test_a_bucket_unshards_and_reduces():
    def body(mesh):
        bucket = two_buckets(mesh).buckets()[1]
        full, grad = np.empty(SHAPE, np.float32), np.empty((5, 14), np.float32)
        bucket.unshard({"b": rows(WEIGHT, mesh)}, {"b": full}).wait()
        np.testing.assert_array_equal(full, WEIGHT)
        for reduction, factor in (("mean", 2), ("sum", 4)):
            ours = GRAD * [0, 4][mesh.rank]
            bucket.reduce({"b": ours}, {"b": grad}, reduction=reduction).wait()
            np.testing.assert_array_equal(grad, rows(GRAD, mesh) * factor)

    on_threads({"dp": 2}, body)


def test_a_checkpoint_from_two_ranks_resumes_on_one(tmp_path):
    def body(mesh):
        optimizer = Optimizer([Param("w", SHAPE, [Shard(0)])], mesh=mesh)
        weights = [rows(WEIGHT, mesh)]
        optimizer.step(weights, [rows(GRAD, mesh)])
        optimizer.save(tmp_path / "saved", weights)

    on_threads({"dp": 2}, body)
    weight, momentum = np.empty(SHAPE, np.float32), np.empty(SHAPE, np.float32)
    optimizer = Optimizer([Param("w", SHAPE, caller_state=True)])
    with pytest.raises(OSError, match="absent"):
        optimizer.load(tmp_path / "absent", momenta=[momentum])
    optimizer.load(tmp_path / "saved", [weight], momenta=[momentum])
    optimizer.step([weight], [GRAD], momenta=[momentum])
    np.testing.assert_array_equal(weight, alone(steps=2))
    assert optimizer.step_counts == (2,)


def submit_all(optimizer, weights, grads):
    with optimizer.begin(early=True) as step:
        try:
            step.submit(optimizer.buckets()[0], weights, grads)
        finally:
            step.submit(optimizer.buckets()[1])
            with pytest.raises(meshmuon.InvalidArgumentError):
                step.wait()
    raise meshmuon.InvalidArgumentError("the step has failed on the other rank")


@pytest.mark.parametrize("call", ["create", "extend", "step", "submit", "unshard", "save"])
def test_input_that_python_refuses_on_one_rank_is_an_error_on_all(call, tmp_path):
    def body(mesh):
        optimizer, weights = two_buckets(mesh), {"a": rows(WEIGHT, mesh)}
        given = {"a": rows(GRAD, mesh).astype(np.float64 if mesh.rank else np.float32)}
        param = Param("c", SHAPE, view="rows" if mesh.rank else None)
        calls = {
            "create": lambda: Optimizer([param], mesh=mesh),
            "extend": lambda: optimizer.extend([param], buckets=[BucketConfig("c")]),
            "step": lambda: optimizer.step(weights, given),
            "submit": lambda: submit_all(optimizer, weights, given),
            "unshard": lambda: optimizer.buckets()[0].unshard(given, {"a": WEIGHT.copy()}).wait(),
            "save": lambda: optimizer.save(tmp_path / "saved", {"b": weights["a"], **given}),
        }
        with pytest.raises(TypeError if mesh.rank else meshmuon.InvalidArgumentError):
            calls[call]()
        optimizer.step(weights, {"a": rows(GRAD, mesh)})
        return weights["a"]

    np.testing.assert_array_equal(np.concatenate(on_threads({"dp": 2}, body, timeout=20)), alone())


MPI_PROGRAM = """
import numpy as np
from mpi4py import MPI
from support.reference import random
from meshmuon import Mesh, Optimizer, Param, Shard

expected, grad = random(10, 14), random(10, 14, seed=1)
Optimizer([Param("w", (10, 14))]).step([expected], [grad])
backwards = MPI.COMM_WORLD.Split(key=-MPI.COMM_WORLD.rank)
mesh = Mesh.from_mpi(backwards, {"dp": -1}, timeout=60)
backwards.Free()
assert (mesh.rank, mesh.axes) == (1 - MPI.COMM_WORLD.rank, {"dp": 2})
ours = slice(5 * mesh.rank, 5 * mesh.rank + 5)
weight = random(10, 14)[ours]
Optimizer([Param("w", (10, 14), [Shard(0)])], mesh=mesh).step([weight], [grad[ours]])
assert np.array_equal(weight, expected[ours])
print("equal")
"""


def test_a_mesh_is_made_from_an_mpi4py_communicator():
    require_mpi()
    assert (
        run("mpiexec", "-n", 2, sys.executable, "-c", MPI_PROGRAM, timeout=120).count("equal") == 2
    )


def test_mpi_is_started_and_ended_without_mpi4py():
    require_mpi()
    program = "import meshmuon; mesh = meshmuon.Mesh.from_mpi(); print(mesh.axes); mesh.shutdown()"
    assert "{'world': 1}" in python("-c", program, timeout=120)


def test_the_numpy_example_converges():
    output = python(ROOT / "examples/python/numpy_sharded.py")
    assert float(output.removeprefix("relative error:")) < 0.02


def test_the_manuals_code_runs():
    require_mpi()
    output = python("-c", manual.program("python.md") + "print(stats.num_updated)", timeout=120)
    assert output.endswith("{'qkv': 'updated', 'bias': 'updated'}\n1\n")
