"""`te.convert(model, recipe=...)` under transformers, PEFT, accelerate and TRL."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import transformer_engine.pytorch as te
from support import DEVICE, families, relative_error, simulate
from support.families import SLOW_IMPORTS
from support.modules import emulation_is_expected, under
from support.ranks import run_ranks
from support.steps import RECIPES, assert_same, state_of
from transformer_engine.engine.quantization.scaling import ScaleState
from transformer_engine.kernels.cast import cast
from transformer_engine.pytorch.convert import frozen

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

_SMALL = dict(
    vocab_size=64, bos_token_id=0, eos_token_id=None, pad_token_id=0, hidden_size=32,
    num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1,
)  # fmt: skip
_QWEN = dict(intermediate_size=64, num_key_value_heads=1, head_dim=16)
CONFIGS = {
    "llama": dict(intermediate_size=64),
    "qwen3": _QWEN,
    "qwen3_moe": dict(_QWEN, moe_intermediate_size=16, num_experts=2, num_experts_per_tok=2),
    "falcon": {},
    "gpt2": {},
}
TOKENS = (1 + (torch.arange(8)[:, None] * 5 + 3 * torch.arange(16)) % 63).to(DEVICE)
pytestmark = [
    emulation_is_expected,
    pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing", "ignore:.*save_embedding_layers"),
]


def build(kind="llama", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SMALL, **CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def convert(model, recipe="delayed", **options):
    return te.convert(model, recipe=recipe and RECIPES[recipe](), report=None, **options)


def assert_fp8(actual, expected):
    assert 1e-3 < relative_error(actual, expected) < 0.25


def step(model, factor=1e-6, tokens=TOKENS, recipe=None):
    """The loss and the gradients. At a scale of 1, FP8 would flush all of the latter."""
    model.zero_grad()
    with contextlib.nullcontext() if recipe is None else under(recipe):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    (loss * factor).backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def gradients(model, *args):
    grads = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in step(model, *args)[1:]]
    return torch.cat([grad.flatten() for grad in grads])


def assert_fused(model):
    blocks = [lines[0] for lines in families.blocks_of(model)]
    assert len(blocks) == 2 and all("not fused" not in line for line in blocks), blocks


@contextlib.contextmanager
def no_seeding():
    """Neither a cast seeds, nor does an update wait for the GPU to look for seeds."""
    spy = mock.Mock()
    with (
        mock.patch.object(cast, "seed_scale", spy),
        mock.patch.object(ScaleState, "check_seeds", spy),
    ):
        yield
    assert not spy.called


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_first_step_needs_no_autocast_and_no_calibration(kind):
    model = build(kind)
    assert convert(model) is model
    (loss, *grads), (plain_loss, *plain_grads) = step(model), step(plain := build(kind))
    assert 0 < relative_error(loss, plain_loss) < 0.02
    for each in zip(grads, plain_grads, strict=True):
        assert 1e-3 < relative_error(*each) < 0.4
    with no_seeding():
        assert_fp8(gradients(model), gradients(plain))
        assert_fp8(model(TOKENS).logits, plain(TOKENS).logits)
    assert all(each.fp8 for each in model.modules() if isinstance(each, te.Linear))
    if kind in families.CONFIGS:
        assert_fused(model)
    assert relative_error(gradients(convert(build(kind), None)), gradients(plain)) < 1e-4


@pytest.fixture
def repeatable():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_the_given_recipe_runs_unless_an_autocast_is_open(recipe):
    expected = step(convert(build(), None), recipe=recipe)
    assert_same(step(convert(build(), recipe)), expected)
    assert_same(step(convert(build()), recipe=recipe), expected)


def test_delayed_scales_adapt():
    step(model := convert(build()))
    expected = gradients(build(), 1e-3)
    with no_seeding():
        assert relative_error(gradients(model, 1e-3), expected) > 0.5
        for _ in range(10):  # each GEMM's gradient is too small until the next one's is right
            step(model, 1e-3)
        assert_fp8(gradients(model, 1e-3), expected)


def test_each_part_runs_under_the_recipe_alone():
    model, plain = convert(build(), include_head=True), build()
    hidden = plain.model(TOKENS)[0]
    assert_fp8(model.model(TOKENS)[0], hidden)
    assert_fp8(model.lm_head(hidden), plain.lm_head(hidden))
    assert_fp8(*(each.model.layers[0].mlp(hidden) for each in (model, plain)))


def test_a_joint_gemm_seeds_if_one_of_its_layers_has_not_run():
    model, plain = convert(build()), build()
    for _ in range(2):
        model.model.layers[0].mlp.gate_proj(torch.full((4, 32), 1e-3, device=DEVICE))
    assert_fp8(gradients(model), gradients(plain))


@pytest.mark.parametrize("hooked", [(True, False, False), (False, True, False)])
def test_a_block_may_fall_back_to_its_own_code_at_any_step(hooked):
    model, expected = convert(build()), gradients(build())
    for i, has_hook in enumerate(hooked):
        with contextlib.ExitStack() as stack:
            if has_hook:
                stack.enter_context(
                    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
                )
            if i:
                stack.enter_context(no_seeding())
            assert_fp8(gradients(model), expected)
        assert ("not fused, because mlp has a hook" in families.blocks_of(model)[0][0]) == has_hook


def test_a_block_whose_layers_have_different_recipes_is_not_fused():
    model, reports = build(), []
    convert(mlp := model.model.layers[0].mlp)
    te.convert(model, report=reports.append)
    assert reports[0].fused == ["model.layers.1"]
    model(TOKENS)
    assert mlp.up_proj.fp8 and not model.model.layers[0].self_attn.q_proj.fp8


def test_all_layers_of_an_mlp_are_converted():
    mlp = convert(build().model.layers[0].mlp)
    assert sum(isinstance(each, te.Linear) for each in mlp.children()) == 3


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("steps", [0, 1])
def test_a_copy_has_the_recipe_the_scales_and_its_own_weights(duplicate, steps):
    model = convert(build())
    for _ in range(steps):
        step(model)
    other = duplicate(model)
    for tokens in (TOKENS.flip(1), TOKENS):
        assert_same(step(other, 2e-6, tokens), step(model, 2e-6, tokens))
    assert_fused(other)
    other.load_state_dict(build(seed=1).state_dict())
    assert_same(model.state_dict(), build().state_dict())


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_state_dict_is_the_plain_models_and_loading_forgets_the_old_weights(is_frozen):
    def made(seed):
        model = build(seed=seed)
        model.model.layers.requires_grad_(not is_frozen)
        return convert(model)

    step(model := made(0), 1.0)
    assert list(model.state_dict()) == list(build().state_dict())
    (plain := build(seed=1)).load_state_dict(model.state_dict())
    assert_same(plain.state_dict(), build().state_dict())
    with torch.no_grad():
        model(TOKENS)
    model.load_state_dict(build(seed=1).state_dict())
    fresh = made(1)
    for _ in range(2):
        assert_same(step(model), step(fresh))


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(reentrant):
    models = [convert(build()).train() for _ in range(2)]
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    for tokens in (TOKENS, TOKENS.flip(1), TOKENS):
        assert_same(*(step(model, 1e-6, tokens) + state_of(model) for model in models))


@pytest.mark.parametrize("lora", [False, True])
def test_blocks_replay_once_they_are_seeded(lora):
    pytest.importorskip("triton")
    model = build().bfloat16()
    step(model := convert(adapted(model) if lora else model))
    with simulate.host_only() if DEVICE == "cpu" else contextlib.nullcontext(), no_seeding():
        for _ in range(3):
            step(model)
        with simulate.outcomes() as outcomes:
            step(model)
    assert set(outcomes) == {"replayed"}
    for title, _, forward, backward, *_ in families.blocks_of(model):
        assert "in one fused chain" in title
        assert "forward: replayed" in forward and "backward: replayed" in backward


def assert_generates_in_fp8(model, plain):
    real = (torch.arange(16) >= torch.arange(8)[:, None]).long().to(DEVICE)  # padded on the left
    options = dict(return_dict_in_generate=True, output_logits=True, do_sample=False)
    made = model.generate(input_ids=TOKENS * real, attention_mask=real, max_new_tokens=3, **options)
    real = torch.nn.functional.pad(real, (0, 3), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    expected = plain(input_ids=made.sequences, attention_mask=real, position_ids=positions).logits
    for i, logits in enumerate(made.logits):
        assert_fp8(logits, expected[:, 15 + i])


def test_generate():
    assert_generates_in_fp8(convert(build()), build())


def test_save_pretrained_round_trips(tmp_path):
    model = convert(build())
    logits = model(TOKENS).logits
    model.save_pretrained(tmp_path)
    loaded, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_same(loaded.to(DEVICE).state_dict(), model.state_dict())
    assert_same(convert(loaded)(TOKENS).logits, logits)


@pytest.mark.parametrize("lora", [False, True])
def test_the_whole_model_compiles_to_one_graph(lora):
    torch.compiler.reset()
    model, plain = (adapted(build()) if lora else build() for _ in range(2))
    compiled = torch.compile(convert(model), fullgraph=True, backend="aot_eager")
    assert_fp8(gradients(compiled), gradients(plain))
    with no_seeding(), torch.compiler.set_stance("fail_on_recompile"):
        assert_fp8(gradients(compiled), gradients(plain))
    assert_fused(model)


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def adapted_and_converted(first, targets):
    if first == "lora":
        return convert(adapted(build(), targets))
    return adapted(convert(build()), targets)


@pytest.mark.parametrize("first", ["lora", "convert"])
def test_lora_trains_and_generates(first):
    targets = ["v_proj", "up_proj", "down_proj", "lm_head"]
    model, plain = adapted_and_converted(first, targets), adapted(build(), targets)
    assert_fp8(gradients(model), gradients(plain))
    assert_fused(model)
    for name, parameter in model.named_parameters():
        assert parameter.grad.any() if "lora_" in name else parameter.grad is None
    with no_seeding():
        assert_fp8(gradients(model), gradients(plain))
        assert_generates_in_fp8(model, plain)


@pytest.mark.parametrize("first", ["lora", "convert"])
def test_lora_is_saved_alone_and_merged_for_plain_models(first, tmp_path):
    step(model := adapted_and_converted(first, "all-linear"))
    expected = adapted(build())(input_ids=TOKENS).logits
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(build(), tmp_path / "adapter")
    assert relative_error(loaded(input_ids=TOKENS).logits, expected) < 1e-4

    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    loaded, info = type(merged).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(info.values())
    assert relative_error(loaded.to(DEVICE)(TOKENS).logits, expected) < 1e-4
    assert_fp8(merged(TOKENS).logits, expected)


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_frozen_weights_are_cast_once_or_stored_in_the_recipes_format(recipe):
    model, stored = (convert(adapted(build()), recipe, quantize_frozen=q) for q in (False, True))
    with mock.patch.object(frozen, "_quantized", wraps=frozen._quantized) as quantized:
        for _ in range(2):
            assert_same(step(stored), step(model))
    assert quantized.call_count == 8  # four GEMMs in each block
    assert_fused(stored)
    assert list(stored.state_dict()) == list(adapted(build()).state_dict())


@pytest.mark.parametrize(("kind", "dora"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_lora_that_is_added_later_is_the_ordinary_kind_and_merges(kind, dora):
    model = adapted(te.convert(build(kind), report=None), use_dora=dora)
    kinds = {type(each) for each in model.modules() if hasattr(each, "base_layer")}
    assert kinds == {peft.tuners.lora.Linear}
    expected = adapted(build(kind), use_dora=dora)(input_ids=TOKENS).logits
    assert relative_error(model(input_ids=TOKENS).logits, expected) < 1e-4
    assert relative_error(model.merge_and_unload()(TOKENS).logits, expected) < 1e-4


def test_peft_keeps_its_own_choice_for_layers_that_were_not_converted():
    model = torch.nn.Sequential(te.Linear(8, 8), torch.nn.Linear(8, 8, device=DEVICE))
    convert(model, include_head=True)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "1"]))
    assert [type(each).__name__ for each in model] == ["TeLinear", "Linear"]


def arguments(kind, folder, **options):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    common = dict(max_steps=3, per_device_train_batch_size=2, learning_rate=1e-2, report_to=[])
    common |= dict(use_cpu=DEVICE == "cpu", disable_tqdm=True, save_strategy="no")
    return kind(folder, **common | options)


ROWS = [dict(input_ids=row, labels=row, extra=[1] * i) for i, row in enumerate(TOKENS.tolist())]


def trainer_of(model, folder, **options):
    settings = arguments(transformers.TrainingArguments, folder, **options)
    return transformers.Trainer(model, settings, train_dataset=ROWS)


@pytest.mark.usefixtures("repeatable")
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_trains_and_predicts_and_checkpointing_changes_nothing(bf16, tmp_path):
    models = convert(build()), convert(build())
    for checkpoints, model in enumerate(models):
        trainer = trainer_of(model, tmp_path, bf16=bf16, gradient_checkpointing=bool(checkpoints))
        trainer.train()
    assert trainer.model_accepts_loss_kwargs
    assert_same(*(model.state_dict() for model in models))
    (plain := build()).load_state_dict(model.state_dict())
    logits = torch.tensor(trainer.predict(ROWS).predictions, device=DEVICE)
    assert 0.015 < relative_error(logits, plain(TOKENS).logits) < 0.25


@pytest.mark.usefixtures("repeatable")
def test_trainer_resumes(tmp_path):
    whole, resumed = convert(build(), "current"), convert(build(), "current")
    trainer_of(whole, tmp_path, save_strategy="steps", save_steps=2).train()
    trainer_of(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed.state_dict(), whole.state_dict())


def test_sft_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )
    rows = datasets.Dataset.from_dict(dict(input_ids=TOKENS.tolist()))
    losses = []
    for model in (convert(build()), build()):
        settings = arguments(trl.SFTConfig, str(tmp_path), bf16=False)
        trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        losses.append(trainer.train().training_loss)
    assert 1e-5 < abs(losses[0] / losses[1] - 1) < 0.02


def test_accelerate_accumulates_in_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(
        mixed_precision="bf16", gradient_accumulation_steps=2, cpu=DEVICE == "cpu"
    )
    model = accelerator.prepare(convert(build()))
    for half in TOKENS.chunk(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=half, labels=half).loss * 1e-6)
    grads = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert 0.03 < relative_error(grads, gradients(build())) < 0.25
    assert_fused(model)


def _data_parallel():
    tokens, expected, scales = TOKENS.chunk(2)[dist.get_rank()], gradients(build()), []
    replicated, sharded = convert(build()), convert(build())
    for block in sharded.model.layers:
        fully_shard(block)
    for model in (torch.nn.parallel.DistributedDataParallel(replicated), fully_shard(sharded)):
        assert_fp8(gradients(model, 1e-6, tokens), expected)
        with no_seeding():
            assert_fp8(gradients(model, 1e-6, tokens), expected)
        assert_fused(model)
        metas = [each.fp8_meta for each in model.modules() if isinstance(each, te.Linear)]
        scales += [m[key].scale.clone() for m in metas for key in ("scaling_fwd", "scaling_bwd")]
        state = get_model_state_dict(model)
        assert list(state) == list(build().state_dict())
        set_model_state_dict(model, state)
        assert_fp8(gradients(model, 1.0, tokens), expected * 1e6)
    return scales


def test_ddp_and_fsdp_ranks_share_their_scales():
    assert_same(*run_ranks(2, _data_parallel, imports=SLOW_IMPORTS))
