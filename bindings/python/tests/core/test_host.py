"""Living in someone else's process: callbacks, threads, signals, forks and exits."""

import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import on_threads, python, require, require_mpi
from support.queues import pair
from support.reference import random

import meshmuon
from meshmuon import Mesh, Optimizer, Param, Shard

PARAMS = [Param("w", (8, 6), [Shard(0)])]


def create(mesh):
    return Optimizer(PARAMS, mesh=mesh)


def shards():
    return [random(4, 6)], [random(4, 6, seed=1)]


def waiting_pair(**options):
    transports, optimizers = pair(create, **options)
    transports[0].waiting.clear()
    return transports, optimizers


def once_waiting(transport, action):
    """The action needs the GIL, so it runs only if the wait has released it."""
    thread = threading.Thread(target=lambda: transport.waiting.wait(60) and action())
    thread.start()
    return thread


def test_a_python_transport_gives_the_bits_of_threads_and_is_released():
    def body(mesh):
        weights, grads = shards()
        create(mesh).step(weights, [grads[0] + mesh.rank])
        return weights[0]

    transports, results = pair(body)
    np.testing.assert_array_equal(results, on_threads({"dp": 2}, body))
    lent = weakref.ref(transports[0])
    del transports
    gc.collect()
    assert lent() is None


def test_a_callback_that_raises_fails_every_rank():
    transports, optimizers = pair(create, timeout=3)
    transports[1].fault = OSError("the cable is cut")
    with ThreadPoolExecutor(2) as pool:
        peer, faulty = (pool.submit(optimizer.step, *shards()) for optimizer in optimizers)
    with pytest.raises(meshmuon.TransportError, match="OSError: the cable is cut"):
        faulty.result()
    with pytest.raises(TimeoutError):
        peer.result()
    with pytest.raises(meshmuon.MuonError, match="the cable is cut"):
        optimizers[1].step(*shards())


def test_a_callback_that_exits_fails_the_step_and_spares_the_process():
    transports, (first, _second) = pair(create)
    transports[0].fault = SystemExit("the cable is cut")
    with pytest.raises(meshmuon.TransportError, match="SystemExit: the cable is cut"):
        first.step(*shards())
    with pytest.raises(meshmuon.MuonError, match="the cable is cut"):
        first.step(*shards())


def test_ctrl_c_ends_a_wait_that_can_then_go_on():
    transports, (first, second) = waiting_pair()
    step = first.begin(*shards())
    with pytest.raises(KeyboardInterrupt):
        once_waiting(transports[0], lambda: os.kill(os.getpid(), signal.SIGINT))
        step.wait()
    second.step(*shards())
    assert step.wait().num_updated == 1


@pytest.mark.parametrize("call", ["step", "extend"])
def test_ctrl_c_aborts_a_blocked_collective(call, monkeypatch):
    monkeypatch.setattr("meshmuon._handle.PATIENCE_SECONDS", 0.1)  # The peer never comes.
    transports, (first, _second) = waiting_pair()
    with pytest.raises(KeyboardInterrupt):
        once_waiting(transports[0], lambda: os.kill(os.getpid(), signal.SIGINT))
        first.step(*shards()) if call == "step" else first.extend([Param("v", (2, 2))])
    with pytest.raises(meshmuon.MuonError, match=r"(?i)abort|destroyed"):
        first.step(*shards())


def test_an_abort_from_another_thread_frees_a_wait():
    transports, ((mesh, first), _second) = pair(lambda mesh: (mesh, create(mesh)))
    transports[0].waiting.clear()
    once_waiting(transports[0], mesh.abort)
    with pytest.raises(meshmuon.AbortedError):
        first.step(*shards())


def test_dropping_a_step_whose_callback_needs_the_gil_returns():
    transports, (first, _second) = waiting_pair()
    step = first.begin(*shards())
    assert transports[0].waiting.wait(60)
    del step
    assert transports[0].aborted.is_set()


def test_a_second_step_is_refused_while_one_runs():
    _, (first, second) = waiting_pair()
    step = first.begin(*shards())
    with pytest.raises(meshmuon.InvalidStateError):
        first.step(*shards())
    second.step(*shards())
    assert step.wait().num_updated == 1


def test_closing_a_handle_under_another_threads_call_is_safe():
    transports, (first, second) = waiting_pair()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first.enqueue, *shards())
        assert transports[0].waiting.wait(60)
        first.close()
        second.step(*shards())
    assert running.exception() is None


def test_the_thread_count_can_change():
    mesh = Mesh(num_threads=1)
    mesh.num_threads = 3
    assert mesh.num_threads == 3


PRELUDE = """
import os, sys, threading
import numpy as np
import meshmuon
from meshmuon import Mesh, Optimizer, Param, Shard
from support.queues import pair
from support.reference import random

params = [Param("w", (8, 6), [Shard(0)])]
transports, (first, second) = pair(lambda mesh: Optimizer(params, mesh=mesh))
transports[0].waiting.clear()
arrays = [random(4, 6)], [random(4, 6)]
"""

FORK = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
expected = meshmuon.orthogonalize(random(64, 96))
step = first.begin(*arrays)
transports[0].waiting.wait()
if os.fork() == 0:
    for call in (step.wait, lambda: second.step(*arrays)):
        try:
            call()
        except meshmuon.InvalidStateError as error:
            print(error)
    assert np.array_equal(meshmuon.orthogonalize(random(64, 96)), expected)
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
second.step([random(4, 6)], [random(4, 6)])
print("updated", step.wait().num_updated)
"""


def test_a_forked_child_is_refused_old_handles_and_leaves_the_parent_well():
    output = python("-c", PRELUDE + FORK, timeout=50)
    assert output.count("made before a fork") == 2
    assert output.endswith("updated 1\n")


@pytest.mark.parametrize(
    "ending",
    [
        "buckets = first.buckets(); cycle = [first, second]; cycle.append(cycle)",
        "step = first.begin(*arrays); transports[0].waiting.wait()",
        "threading.Thread(target=first.step, args=arrays, daemon=True).start()\n"
        "transports[0].waiting.wait()",
        "logged = Optimizer([Param('w', (300, 400))], mesh=Mesh(log=lambda *line: None))\n"
        "step = logged.begin([random(300, 400)], [random(300, 400)])",
    ],
    ids=["idle", "blocked step", "daemon thread", "running step that logs"],
)
def test_python_exits_cleanly_with_live_handles(ending):
    output = python("-c", f"{PRELUDE}{ending}\nthreading.excepthook = id\nprint('end')", timeout=50)
    assert output == "end\n"


NEIGHBOURS = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
import jax, torch, meshmuon
from mpi4py import MPI
from support.reference import error, newton_schulz, random

x = random(16, 24)
mesh = meshmuon.Mesh.from_mpi(MPI.COMM_WORLD)
for array in (torch.from_numpy(x) @ torch.eye(24), jax.numpy.asarray(x) @ jax.numpy.eye(24)):
    result = meshmuon.orthogonalize(array, mesh=mesh)
    assert type(result) is type(array)
    assert error(result.tolist(), newton_schulz(x)) < 1e-4
try:
    meshmuon.Optimizer([meshmuon.Param("w", (3,))])
except meshmuon.InvalidArgumentError:
    print("ranks:", MPI.COMM_WORLD.allreduce(1))
"""


# Between them, the two orders put each package before and after each other one.
@pytest.mark.parametrize("direction", [1, -1])
def test_frameworks_share_the_process_in_any_import_order(direction):
    require_mpi()
    for name in ("torch", "jax"):
        require(name, load=False)
    order = ["meshmuon", "torch", "jax", "mpi4py.MPI"][::direction]
    assert "ranks: 1" in python("-c", NEIGHBOURS, *order)
