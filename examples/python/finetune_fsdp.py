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
    tokens = torch.tensor(tokenizer(arguments.text.read_text(), verbose=False).input_ids)
    sequences = tokens.unfold(0, arguments.length, arguments.length)
    ours = sequences[torch.randperm(len(sequences))].tensor_split(mesh.size())[dist.get_rank()]
    held_out, *batches = ours.to(device).split(arguments.batch)
    if not batches:
        raise SystemExit(f"{arguments.text} is too short to give each rank two batches")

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
