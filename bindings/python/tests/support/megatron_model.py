"""A model of Megatron's own layers, for programs that build their config by hand."""

import argparse
import contextlib
import sys
import types
from unittest import mock

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import layer_wise_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import MegatronModule, TransformerConfig


@contextlib.contextmanager
def parallel(tp, pp=1):
    parallel_state.initialize_model_parallel(tp, pp)
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()


class Model(MegatronModule):
    def __init__(self, dtype):
        config = TransformerConfig(
            num_layers=1,
            hidden_size=24,
            num_attention_heads=8,
            num_query_groups=4,
            kv_channels=4,
            tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
            use_cpu_initialization=True,
            params_dtype=dtype,
        )
        super().__init__(config)
        torch.manual_seed(0)
        options = {"config": config, "init_method": config.init_method}
        column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
        self.embedding = tensor_parallel.VocabParallelEmbedding(16, 24, **options)
        self.embedding.weight.is_embedding_or_output_parameter = True
        self.linear_qkv = column(24, 64, **options)
        self.linear_fc1 = column(24, 80, bias=False, **options)
        row_options = {"bias": False, "input_is_parallel": True, "skip_bias_add": False, **options}
        self.linear_fc2 = row(80, 24, **row_options)
        self.experts = row(16, 24, is_expert=True, **row_options)
        self.router = torch.nn.Linear(24, 6, bias=False, dtype=dtype)


@contextlib.contextmanager
def as_in_the_training_loop():
    """As if Megatron had read a command line. The wheel of 0.16 has no training package."""
    name = "megatron.training.global_vars"
    module = sys.modules.setdefault(name, stand_in := types.ModuleType(name))
    try:
        with mock.patch.object(module, "_GLOBAL_ARGS", argparse.Namespace(), create=True):
            yield
    finally:
        if module is stand_in:
            del sys.modules[name]


def make_model(dtype=torch.float32, layer_wise=False):
    """Wrapped as Megatron's training loop would."""
    model, ddp = Model(dtype), DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    if not layer_wise:
        return DistributedDataParallel(model.config, ddp, model)
    plan = layer_wise_optimizer.configure_ddp_for_layer_wise_optimizer(
        [model], ddp, use_layer_wise_distributed_optimizer=True
    )
    replicas = parallel_state.get_data_parallel_world_size()
    params = list(model.parameters())
    layout = plan(params, None, replicas, ddp, expert_data_parallel_world_size=replicas)
    return DistributedDataParallel(model.config, ddp, model, full_param_layout=layout)


def set_gradients(model, step):
    """Replicas get the same gradient, and the shards of a weight different ones."""
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    for index, param in enumerate(model.parameters()):
        shard = tp_rank if getattr(param, "tensor_model_parallel", False) else 0
        generator = torch.Generator().manual_seed(1000 * step + 10 * index + shard)
        param.main_grad.copy_(torch.randn(param.shape, generator=generator))


def inner(optimizer, kind):
    wrappers = getattr(optimizer, "chained_optimizers", None)
    if wrappers is None:
        return [optimizer.optimizer] if isinstance(optimizer.optimizer, kind) else []
    return [found for wrapper in wrappers for found in inner(wrapper, kind)]


def weights(model):
    return {
        name: getattr(param, "main_param", param).detach().clone()
        for name, param in model.named_parameters()
        # A layer-wise optimizer has master weights only for what this rank steps.
        if getattr(param, "main_param", param) is not None
    }


def train(model, optimizer, steps=range(3)):
    """How far each weight moves, under Megatron's scheduler and clipping."""
    schedule = OptimizerParamScheduler(
        optimizer, 0.002, 0.02, 0.0, 2, 10, "cosine", 0.1, 0.2, 10, "linear"
    )
    schedule.step(steps[0])
    before = weights(model)
    for step in steps:
        set_gradients(model, step)
        assert optimizer.step()[0]
        schedule.step(1)
    return {name: weight - before[name] for name, weight in weights(model).items()}
