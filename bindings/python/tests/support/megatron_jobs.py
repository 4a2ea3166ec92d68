"""Runs Megatron's `pretrain()` on gloo ranks, from command lines, and records what each step did.

Usage: megatron_jobs.py ours|stock FOLDER, where FOLDER/SIDE.json has each job's ranks and flags.
Megatron takes long to import, so the ranks of every job are forked from one process.
"""

import gc
import importlib
import importlib.util
import json
import multiprocessing
import os
import sys
import zlib
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support.megatron_gpu import use_latent_attention, without_a_gpu

LENGTH, VOCABULARY = 8, 32
COMMON = f"""
    --num-layers 2 --hidden-size 24 --ffn-hidden-size 40 --num-attention-heads 4 --kv-channels 4
    --seq-length {LENGTH} --max-position-embeddings {LENGTH} --position-embedding-type rope
    --tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --make-vocab-size-divisible-by 8
    --untie-embeddings-and-output-weights --disable-bias-linear
    --micro-batch-size 1 --train-iters 3 --eval-iters 0 --eval-interval 100 --num-workers 0
    --lr 0.02 --lr-decay-style cosine --lr-decay-iters 10 --weight-decay 0.1
    --muon-fp32-matmul-prec high --attention-dropout 0 --hidden-dropout 0
    --distributed-backend gloo --transformer-impl local --use-cpu-initialization
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
    --no-bias-gelu-fusion --no-bias-dropout-fusion --no-persist-layer-norm --no-one-logger
    --rerun-mode disabled --no-save-rng --no-load-rng
"""


def mend_the_reference():
    """Megatron 0.21 turns its own Muon off unless it finds SOAP where no release has it yet."""
    if importlib.util.find_spec("emerging_optimizers.legacy_soap") is None:
        soap = importlib.import_module("emerging_optimizers.soap.soap")
        sys.modules["emerging_optimizers.legacy_soap"] = soap


class Recorder:
    """Watches every PyTorch optimizer, and replaces each gradient by a seeded one.

    A true gradient would depend on how bf16 rounds the weights, and so magnify any difference.
    """

    def __init__(self):
        self.before, self.seen, self.hooked = {}, [], []
        self.steps = set()
        register_optimizer_step_pre_hook(self.note)

    def note(self, optimizer, *_):
        if optimizer not in self.before:
            self.before[optimizer] = [p.detach().clone() for p in parameters(optimizer)]

    def watch(self, model):
        from megatron.core import parallel_state

        if model in self.hooked:
            return
        self.hooked.append(model)
        for name, param in model.named_parameters():
            sharded = getattr(param, "tensor_model_parallel", False) or "experts" in name
            rank = dist.get_rank() if sharded else parallel_state.get_data_parallel_rank()
            param.register_hook(lambda grad, key=(name, rank): seeded(grad, *key, iteration()))

    def forward_step(self, batches, model):
        self.watch(model)
        self.steps.add(iteration())
        tokens = torch.arange(LENGTH).unsqueeze(0)
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        output = model(tokens, tokens, mask, labels=tokens + 1)
        # Only by now has an overlapped gather brought the other replicas' weights.
        self.seen = [p.detach().float().clone() for m in self.hooked for p in m.parameters()]
        return output, lambda losses: (losses.mean(), {})

    def result(self):
        optimizers = [
            {
                "class": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
                "changes": [
                    now.detach() - then
                    for now, then in zip(parameters(optimizer), before, strict=True)
                ],
                "saved": optimizer.state_dict(),
                "held": sum(
                    value.nbytes for state in optimizer.state.values() for value in state.values()
                ),
            }
            for optimizer, before in self.before.items()
        ]
        return {"optimizers": optimizers, "seen": self.seen, "steps": len(self.steps)}


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def release():
    from megatron import core

    return int(core.__version__.split(".")[1])


def iteration():
    from megatron import training

    if release() <= 20:
        return training.get_args().curr_iteration
    return training.get_train_state().iteration


def seeded(like, *key):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randn(like.shape, generator=generator).to(like.dtype)


def datasets(sizes, **_):
    return torch.utils.data.TensorDataset(torch.zeros(sizes[0])), None, None


def model_provider(pre_process=True, post_process=True, config=None, **more):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.training import get_args
    from megatron.training.arguments import core_transformer_config_from_args

    config = config or core_transformer_config_from_args(get_args())
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    if config.multi_latent_attention:
        use_latent_attention(spec)
    stage = {"pre_process": pre_process, "post_process": post_process, **more}
    return GPTModel(config, spec, VOCABULARY + 16, LENGTH, position_embedding_type="rope", **stage)


def add_fields_without_flags(parser):
    """Megatron copies these into its config if they are there, as from Primus's YAML."""
    parser.add_argument("--coupled-decay", dest="decoupled_weight_decay", action="store_false")
    parser.add_argument("--adaptive-muon-moment2-method", default="adamuon")
    parser.add_argument("--adaptive-muon-beta2", type=float, default=0.95)
    parser.add_argument("--adaptive-muon-eps", type=float, default=1e-8)
    return parser


def pretrain(forward_step):
    """As pretrain_gpt.py does, which the wheels leave out."""
    from megatron import training
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments

    datasets.is_distributed = True
    given = {
        "train_valid_test_dataset_provider": datasets,
        "model_provider": model_provider,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward_step,
    }
    if release() <= 17:
        training.pretrain(**given, extra_args_provider=add_fields_without_flags)
        return
    args = arguments.parse_and_validate_args(add_fields_without_flags)
    model = argument_utils.gpt_config_from_args(args) if release() >= 19 else None
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if release() >= 20:
        training.global_vars.set_run_config(config)
    if release() == 20:  # Later ones do this in pretrain().
        training.global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    training.pretrain(config, **given)


def run_rank(path, rank, size, flags, main):
    log = os.open(f"{path}.{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    # Megatron runs make on its data set helper, which the wheel has built and gives no Makefile.
    os.environ["MAKEFLAGS"] = "--version"
    sys.argv[1:] = flags
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=size)
    recorder = Recorder()
    with without_a_gpu():
        main(recorder.forward_step)
    torch.save(recorder.result(), f"{path}.{rank}.pt")


def run_job(path, size, flags, main):
    """If a rank fails, the others are ended, as a launcher would."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(path, r, size, flags, main)) for r in range(size)]
    for process in ranks:
        process.start()
    while waiting := [process.sentinel for process in ranks if process.exitcode is None]:
        if any(process.exitcode for process in ranks) or not wait(waiting, timeout=300):
            for process in ranks:
                process.kill()
                process.join()


def import_what_every_rank_would():
    for module in ("megatron.training", "megatron.core.tokenizers.text.libraries", "torch._dynamo"):
        importlib.import_module(module)
    gc.freeze()  # Megatron collects garbage, which would copy every page of the parent's.


def main():
    side, folder = sys.argv[1], Path(sys.argv[2])
    if side == "stock":
        mend_the_reference()
    import_what_every_rank_would()
    if side == "ours":
        import meshmuon.megatron

        meshmuon.megatron.install()
    for name, (size, flags) in json.loads((folder / f"{side}.json").read_text()).items():
        run_job(folder / f"{name}.{side}", size, [*COMMON.split(), *flags], pretrain)


if __name__ == "__main__":
    main()
