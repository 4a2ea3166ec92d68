import pytest
from support import reference, require

torch = require("torch")
transformers = require("transformers")

from meshmuon.torch import MatrixView, Muon, route  # noqa: E402

nn = torch.nn
TINY = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0
    return transformers.GPT2LMHeadModel(config)


def muon_views(model, **options):
    return {
        entry.name: entry.view for entry in route(model, **options) if entry.algorithm == "muon"
    }


def test_gpt2s_conv1d_is_seen_as_in_by_out_and_its_tied_head_is_updated_once():
    model = gpt2()
    optimizer = Muon.for_model(model, lr=0.01, adjust_lr_fn="original", adamw_lr=0.003)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    optimizer.step()

    name = "transformer.h.0.mlp.c_fc.weight"
    weight, start = model.get_parameter(name), before[name].T.numpy()
    expected = reference.muon(start, [weight.grad.T], lr=0.01, weight_decay=0.1)
    assert reference.error(weight.detach().T.numpy() - start, expected - start) < 1e-4
    for name, decay in (("transformer.wte.weight", 0.1), ("transformer.ln_f.weight", 0.0)):
        twin = nn.Parameter(before[name])
        twin.grad = model.get_parameter(name).grad
        torch.optim.AdamW([twin], lr=0.003, betas=(0.9, 0.95), weight_decay=decay).step()
        torch.testing.assert_close(model.get_parameter(name), twin)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert len(optimizer.state) == len(before)


def test_the_default_scale_gives_an_update_of_adamws_size():
    model = nn.Linear(96, 64, bias=False)
    start = model.weight.detach().clone()
    model.weight.grad = torch.randn(64, 96)
    Muon.for_model(model, lr=0.01, weight_decay=0).step()
    assert 0.15 < (model.weight - start).square().mean().sqrt() / 0.01 < 0.25


def test_the_routing_is_printed():
    lines = [line.split() for line in Muon.for_model(gpt2()).routing().splitlines()]
    rows = {line[0]: " ".join(line[1:]) for line in lines}
    assert rows["transformer.wte.weight"] == "[32, 16] adamw 0.1 embedding, tied to the head"
    assert (
        rows["transformer.h.0.mlp.c_fc.weight"] == "[16, 64] muon 0.1 outputs=(1,) [in, out] matrix"
    )
    assert rows["transformer.ln_f.weight"] == "[16] adamw 0 norm"


@pytest.mark.parametrize(
    ("kind", "view"),
    [("Mixtral", MatrixView(batch=(0,))), ("GptOss", MatrixView(batch=(0,), outputs=(2,)))],
)
def test_stacked_experts_are_separate_matrices(kind, view):
    config = getattr(transformers, f"{kind}Config")(**TINY, num_local_experts=4)
    with torch.device("meta"):
        views = muon_views(getattr(transformers, f"{kind}ForCausalLM")(config))
    experts = {name.rpartition(".")[2]: seen for name, seen in views.items() if "experts" in name}
    assert experts == {"gate_up_proj": view, "down_proj": view}
    assert "model.layers.0.self_attn.q_proj.weight" in views
    assert not {"lm_head.weight", "model.embed_tokens.weight"} & set(views)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.zeros(1, 5, 8))
        self.patch = nn.Conv2d(3, 8, 2)
        self.mix = nn.Conv1d(8, 8, 3, groups=8)
        self.up = nn.ConvTranspose2d(8, 4, 2)
        self.norm = nn.LayerNorm((4, 4))
        self.attention = nn.MultiheadAttention(8, 2)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.fc = nn.Linear(8, 10)


def test_convolutions_go_to_muon_and_tables_norms_and_the_last_layer_do_not():
    assert muon_views(Vision()) == {
        "patch.weight": None,
        "mix.weight": MatrixView(outputs=(0,)),
        "up.weight": MatrixView(outputs=(1,)),
        "attention.in_proj_weight": None,
        "attention.out_proj.weight": None,
    }
    assert not any("frozen" in entry.name for entry in route(Vision()))


def test_a_normalised_weight_is_routed_by_its_layer():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3))
    assert muon_views(layer) == {"parametrizations.weight.original1": MatrixView(outputs=(0,))}


def test_a_stack_of_blocks_has_no_head():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(2)))
    assert list(muon_views(blocks)) == ["0.0.weight", "1.0.weight"]
    assert list(muon_views(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))) == ["0.weight"]


def test_patterns_override_the_routing_and_must_match():
    fused = MatrixView(sections=(8, 8, 8))
    views = muon_views(
        Vision(), adamw=["patch.*", "mix.*", "up.*"], views={"*.in_proj_weight": fused}
    )
    assert views == {"attention.in_proj_weight": fused, "attention.out_proj.weight": None}
    with pytest.raises(ValueError, match="'qkv' matches no parameter"):
        route(Vision(), views={"qkv": fused})


def test_wrappers_leave_no_trace_in_the_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Vision()
    model.attention = checkpoint_wrapper(model.attention)
    assert muon_views(torch.compile(model, backend="eager")) == muon_views(Vision())


def test_an_unnamed_group_joins_a_routed_model():
    optimizer = Muon.for_model(Vision())
    added = nn.Parameter(torch.zeros(3, 5))
    optimizer.add_param_group({"params": [added]})
    added.grad = torch.ones(3, 5)
    optimizer.step()
    assert (added < 0).all()


def test_trainer_lowers_the_loss_and_resumes_with_the_same_bits(tmp_path):
    require("accelerate")
    rows = [torch.arange(start, start + 12) for start in range(16)]
    data = [{"input_ids": row, "labels": row} for row in rows]

    def train(resume=None):
        model = gpt2()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=24,
            save_steps=12,
            logging_steps=1,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        optimizers = (Muon.for_model(model, lr=0.03), None)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=resume)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model, losses = train()
    assert losses[-1] < 0.5 * losses[0]
    resumed, _ = train(str(tmp_path / "checkpoint-12"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
