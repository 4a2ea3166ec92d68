"""Fine-tunes a Hugging Face language model with FSDP2 and Muon, on CPUs or GPUs.

torchrun --nproc-per-node 2 examples/python/finetune_fsdp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from meshmuon.torch import Muon

# A long text that every installation of Python has.
TEXT = Path(argparse.__file__)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="the file to learn from")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-4)
    return parser.parse_args()


def deal(tokens: torch.Tensor, ranks: int, batch: int, length: int) -> list[torch.Tensor]:
    """Each rank's sequences: a batch to hold out, and at least one sequence to train on."""
    needed = ranks * (batch + 1) * length
    if len(tokens) < needed:
        raise SystemExit(f"the text has {len(tokens)} tokens, but needs at least {needed}")
    sequences = tokens.unfold(0, length, length)
    return list(sequences[torch.randperm(len(sequences))].tensor_split(ranks))


def loss_on(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def report(label: str, loss: torch.Tensor) -> None:
    total = loss.detach().clone()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"{label}: {total.item() / dist.get_world_size():.3f}", flush=True)


def evaluate(label: str, model: torch.nn.Module, batch: torch.Tensor) -> None:
    model.eval()
    with torch.no_grad():
        report(label, loss_on(model, batch))
    model.train()


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("shard",))
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    shares = deal(tokens, mesh.size(), arguments.batch, arguments.length)
    held_out, *batches = shares[dist.get_rank()].to(device).split(arguments.batch)

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for block in [m for m in model.modules() if type(m).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)

    optimizer = Muon.for_model(model, lr=arguments.lr)
    if dist.get_rank() == 0:
        print(optimizer.routing())

    evaluate("held-out loss before", model, held_out)
    for step in range(arguments.steps):
        loss = loss_on(model, batches[step % len(batches)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(f"step {step + 1}", loss)
    evaluate("held-out loss after", model, held_out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
