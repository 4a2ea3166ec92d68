"""A step or a request is whole or absent, whenever an exception or a signal comes."""

import contextlib
import functools
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import python
from support.interrupts import Injected, Storm, ctrl_c, raising_at, signal_after
from support.queues import pair
from support.reference import random

import meshmuon
from meshmuon import BucketConfig, Mesh, Optimizer, Param, Shard

SHAPE = (48, 64)
KINDS = pytest.mark.parametrize("kind", [KeyboardInterrupt, Injected])
RANKS = pytest.mark.parametrize("ranks", [1, 2])


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """No load on the machine makes a live peer count as hung."""
    monkeypatch.setattr("meshmuon._handle.PATIENCE_SECONDS", 60)


class Rank:
    def __init__(self, mesh, count=2):
        params = [Param(f"w{index}", SHAPE, [Shard(0)]) for index in range(count)]
        buckets = [BucketConfig("w0"), BucketConfig("w[!0]*")]
        self.optimizer = Optimizer(params, mesh=mesh, buckets=buckets)
        self.buckets = self.optimizer.buckets()
        self.whole = [random(*SHAPE, seed=index) for index in range(count)]
        self.weights = [np.split(w, mesh.size)[mesh.rank].copy() for w in self.whole]
        self.grads = [np.cos(weight) for weight in self.weights]
        self.full = [np.zeros(SHAPE, np.float32) for _ in params]

    def step(self):
        self.optimizer.step(self.weights, self.grads)

    def enqueue(self):
        self.optimizer.enqueue(self.weights, self.grads)

    def begin_and_wait(self):
        with self.optimizer.begin(self.weights, self.grads) as step:
            step.wait()

    def early(self):
        with self.optimizer.begin(early=True) as step:
            for bucket in self.buckets:
                step.submit(bucket, self.weights, self.grads)
            step.wait()

    def unshard(self):
        with self.buckets[0].unshard(self.weights, self.full) as request:
            request.wait()

    def count(self):
        """It raises if anything is still running."""
        [count] = set(self.optimizer.step_counts)
        return count

    def step_until(self, count, how):
        while self.count() < count:
            with contextlib.suppress(meshmuon.InvalidArgumentError):  # The other rank refused.
                getattr(self, how)()


def job(ranks, count=2):
    meshes = Mesh.threads({"dp": ranks}, num_threads=1, timeout=60)
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(lambda mesh: Rank(mesh, count), meshes))


def check_interrupted_steps(ranks, how, interrupt, count=2, rounds=None):
    """Rank 0 is interrupted once in each step, and takes it again if it was absent."""
    ours, *peers = job(ranks, count)
    [twin] = job(1, count)
    seen = {0: 0, 1: 0}
    with ThreadPoolExecutor(1) as pool:
        for number in itertools.count() if rounds is None else range(rounds):
            others = [pool.submit(peer.step_until, number + 1, how) for peer in peers]
            before = [weight.copy() for weight in ours.weights]
            error = interrupt(number, getattr(ours, how))
            found = [weight.copy() for weight in ours.weights]
            taken = ours.count() - number
            twin.step()
            after = [weight[: len(before[0])] for weight in twin.weights]
            assert np.array_equal(found, after if taken else before), error
            seen[taken] += error is not None
            ours.step_until(number + 1, how)
            for other in others:
                other.result()
            if error is None and rounds is None:
                break
    shards = [rank.weights for rank in (ours, *peers)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=1), twin.weights)
    return seen


@KINDS
@RANKS
@pytest.mark.parametrize("how", ["step", "enqueue", "begin_and_wait"])
def test_an_exception_at_any_line_leaves_a_step_whole_or_absent(how, ranks, kind):
    seen = check_interrupted_steps(ranks, how, lambda number, call: raising_at(number, kind, call))
    assert min(seen.values()) > 5


@RANKS
def test_real_signals_at_random_times_leave_each_step_whole_or_absent(ranks):
    storm = Storm(ctrl_c)
    seen = check_interrupted_steps(ranks, "step", lambda _, call: storm.during(call), 10, 300)
    assert sum(seen.values()) > 100


@KINDS
@RANKS
def test_an_early_step_that_is_left_at_any_line_is_whole_or_absent_or_says_so(ranks, kind):
    [twin] = job(1)
    twin.step()
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        for number in itertools.count():
            ours, *peers = job(ranks)
            before = [weight.copy() for weight in ours.weights]
            others = [pool.submit(peer.step_until, 1, "early") for peer in peers]
            error = raising_at(number, kind, ours.early)
            found = [weight.copy() for weight in ours.weights]
            after = [weight[: len(before[0])] for weight in twin.weights]
            try:
                taken = ours.optimizer.step_counts
                if taken != (1, 1):
                    ours.early()
            except meshmuon.AbortedError:
                seen.add("failed")
                assert np.array_equal(found, ours.weights), error  # Nothing ran on.
                assert all(other.exception() for other in others)
                continue
            assert taken in ((0, 0), (1, 1)), error
            seen.add(taken[0])
            assert np.array_equal(found, after if taken[0] else before), error
            assert np.array_equal(ours.weights, after), error
            for other in others:
                other.result()
            if error is None:
                break
    assert seen == {0, 1, "failed"}


@KINDS
def test_an_early_step_goes_on_after_an_interrupted_hand_over(kind):
    [ours], [twin] = job(1), job(1)
    for number in itertools.count():
        with ours.optimizer.begin(early=True) as step:
            first, last = (
                functools.partial(step.submit, bucket, ours.weights, ours.grads)
                for bucket in ours.buckets
            )
            first()
            if error := raising_at(number, kind, last):
                last()
            step.wait()
        twin.step()
        assert np.array_equal(ours.weights, twin.weights), error
        if error is None:
            break
    assert number > 20


@KINDS
@RANKS
def test_an_exception_at_any_line_leaves_a_request_whole_or_absent(ranks, kind):
    def unshard_until_done(rank):
        while not rank.full[0].any():
            with contextlib.suppress(meshmuon.InvalidArgumentError):
                rank.unshard()

    seen = set()
    with ThreadPoolExecutor(1) as pool:
        for first in (True, False):  # A bucket's first call blocks, and so takes another way.
            ours, *peers = everyone = job(ranks)
            for number in itertools.count():
                if first:
                    ours, *peers = everyone = job(ranks)
                for rank in everyone:
                    rank.full[0][:] = 0
                others = [pool.submit(unshard_until_done, peer) for peer in peers]
                error = raising_at(number, kind, ours.unshard)
                found = ours.full[0].copy()
                assert ours.count() == 0
                assert not found.any() or np.array_equal(found, ours.whole[0]), error
                assert np.array_equal(found, ours.full[0]), error
                seen.add(bool(found.any()))
                unshard_until_done(ours)
                for other in others:
                    other.result()
                if error is None and number:
                    break
    assert seen == {False, True}


@RANKS
def test_a_signal_handler_never_sees_a_step_half_done(ranks):
    ours, *peers = job(ranks, 10)
    [twin] = job(1, 10)
    seen = []

    def look():
        storm.armed = False
        seen.append((ours.count(), np.array(ours.weights), ours.optimizer.state("w9").copy()))

    storm, history = Storm(look), []
    with ThreadPoolExecutor(1) as pool:
        others = [pool.submit(peer.step_until, 100, "step") for peer in peers]
        for _ in range(100):
            history.append((np.array(twin.weights), twin.optimizer.state("w9").copy()))
            twin.step()
            storm.during(ours.step)
        history.append((np.array(twin.weights), twin.optimizer.state("w9").copy()))
        for other in others:
            other.result()
    assert len(seen) > 20
    for count, weights, momentum in seen:
        assert np.array_equal(weights, history[count][0][:, : len(momentum)])
        assert np.array_equal(momentum, history[count][1][: len(momentum)])


def test_state_is_refused_while_a_step_waits_for_a_peer(monkeypatch, tmp_path):
    monkeypatch.setattr("meshmuon._handle.PATIENCE_SECONDS", 0)
    transports, (ours, peer) = pair(Rank)
    refused = []

    def save():
        for call in (lambda: ours.optimizer.state("w0"), lambda: ours.optimizer.save(tmp_path)):
            with pytest.raises(meshmuon.InvalidStateError, match="still running"):
                call()
            refused.append(call)
        pool.submit(peer.step)

    with ThreadPoolExecutor(1) as pool:
        for how in (ours.step, ours.begin_and_wait):
            transports[0].waiting.clear()
            pool.submit(
                lambda: transports[0].waiting.wait(60) and signal.raise_signal(signal.SIGALRM)
            )
            with signal_after(0, save):
                how()
    assert (len(refused), ours.count()) == (4, 2)


def test_ctrl_c_lets_a_late_peer_finish_the_step():
    transports, (ours, peer) = pair(Rank)
    transports[0].waiting.clear()

    def come_late():
        transports[0].waiting.wait(60)
        signal.raise_signal(signal.SIGALRM)
        time.sleep(0.2)
        peer.step()

    with ThreadPoolExecutor(1) as pool, signal_after(0, ctrl_c), pytest.raises(KeyboardInterrupt):
        late = pool.submit(come_late)
        ours.step()
    late.result()
    assert ours.count() == peer.count() == 1


def test_no_signal_handler_is_installed():
    program = """
import signal, sys
import numpy as np

def dispositions():
    masks = [line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigBlk"))]
    # The C library takes the two signals after 31 for itself once there are threads.
    return [int(mask.split()[1], 16) & (2**31 - 1) for mask in masks]

before = dispositions()
signal.signal = signal.set_wakeup_fd = signal.pthread_sigmask = None
import meshmuon
optimizer = meshmuon.Optimizer([meshmuon.Param("w", (4, 4))])
with optimizer.begin([np.eye(4, dtype="f")], [np.eye(4, dtype="f")]):
    print(dispositions() == before)
"""
    assert python("-c", program) == "True\n"
