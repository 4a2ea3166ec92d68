"""Three gloo ranks, of which the last misbehaves: `peer_faults.py FOLDER FAULT...`.

Each rank writes what it saw to FOLDER/FAULT.RANK. Ranks are forked, to import PyTorch only once,
and there is no launcher, which would end the survivors itself.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from meshmuon.torch import Muon

FOLDER = Path(sys.argv[1])
RANKS, FAULTY = 3, 2
# Faults that peers notice at once get a timeout that the test would not outlast.
TIMEOUTS = {"stopped": 5, "late": 5, "absent": 5}


def attempt(call):
    try:
        call()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


def await_errors(fault, ranks):
    while not all((FOLDER / f"{fault}.{rank}").exists() for rank in ranks):
        time.sleep(0.05)


def misbehave(fault, optimizer, weight):
    if fault in ("killed", "stopped"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    elif fault == "exited":
        sys.exit()
    elif fault == "bad_argument":
        weight.grad = torch.ones(9, 6)
    elif fault == "bad_rate":
        optimizer.param_groups[0]["lr"] = float("nan")
    elif fault in ("late", "absent"):
        await_errors(fault, range(FAULTY))
    elif fault == "interrupted":
        await_errors(fault, [0])


def step_in_a_child(optimizer, fault):
    if os.fork() == 0:
        (FOLDER / f"{fault}.child").write_text(attempt(optimizer.step))
        os._exit(0)
    os.wait()


def rank_main(fault, rank):
    store = dist.FileStore(str(FOLDER / f"{fault}.store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    weight = torch.nn.Parameter(distribute_tensor(torch.eye(9, 6), mesh, [Shard(0)]))
    weight.grad = torch.ones_like(weight)
    optimizer = Muon([("w", weight)], timeout=TIMEOUTS.get(fault, 3600))
    dist.barrier()
    if fault != "absent":
        optimizer.step()
    before = weight.to_local().clone()
    dist.barrier()

    if rank == FAULTY:
        misbehave(fault, optimizer, weight)
        if fault == "forked":
            step_in_a_child(optimizer, fault)
    elif fault == "interrupted" and rank == 0:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    # An absent rank makes no attempt, and so has made one fewer when all try again.
    first = "away" if (fault, rank) == ("absent", FAULTY) else attempt(optimizer.step)
    seen = [first, f"unchanged={torch.equal(weight.to_local(), before)}"]
    seen.append(attempt(optimizer.state_dict))
    (FOLDER / f"{fault}.{rank}").write_text("\n".join(seen))

    if fault not in ("killed", "stopped", "exited"):
        dist.barrier()  # The job's own process group is unharmed.
        if fault in ("late", "absent", "interrupted"):
            optimizer.close()
        weight.grad = torch.ones_like(weight)
        optimizer.param_groups[0]["lr"] = 0.1
        (FOLDER / f"{fault}.{rank}.next").write_text(attempt(optimizer.step))
        dist.barrier()


def main():
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much more of PyTorch.
    context = multiprocessing.get_context("fork")
    jobs = {
        fault: [context.Process(target=rank_main, args=(fault, rank)) for rank in range(RANKS)]
        for fault in sys.argv[2:]
    }
    for fault, ranks in jobs.items():
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 90
        for process in ranks[: FAULTY if fault == "stopped" else RANKS]:
            process.join(max(deadline - time.monotonic(), 0))
        (FOLDER / f"{fault}.codes").write_text(
            str([process.exitcode for process in ranks[:FAULTY]])
        )
        for process in ranks:
            process.kill()
            process.join()


if __name__ == "__main__":
    main()
