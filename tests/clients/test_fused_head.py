"""A converted language model's head and loss, against its unconverted twin's."""

import copy
import inspect
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import transformer_engine.pytorch as te
from support import DEVICE, families, relative_error
from support.allocations import Allocations
from support.families import SLOW_IMPORTS, assert_close, batch, results
from support.ranks import run_ranks
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.convert.deferred_logits import DeferredLogits
from transformer_engine.pytorch.module.dtensor import is_dtensor

transformers = pytest.importorskip("transformers")

VOCABULARY = 75  # no other tensor is as wide
_EXPERTS = dict(num_experts_per_tok=2, output_router_logits=True)
_QWEN_EXPERTS = dict(_EXPERTS, num_experts=4, moe_intermediate_size=16)
CHANGES = {
    **{family: {} for family in families.DECODERS},
    "gemma2": dict(final_logit_softcapping=2.0),
    "gemma": dict(head_dim=16),
    "phi": {},  # its head has a bias
    "mixtral": dict(_EXPERTS, num_local_experts=4),
    "qwen2_moe": dict(_QWEN_EXPERTS, shared_expert_intermediate_size=16),
    "qwen3_moe": _QWEN_EXPERTS,
    **{family: {} for family in ("olmoe", "gpt_oss", "deepseek_v3")},
}


def twins(family="llama", **options):
    plain = families.plain(family, vocab_size=VOCABULARY, **CHANGES[family])
    return plain, te.convert(copy.deepcopy(plain), **{"report": None, **options})


def report_of(model, **options):
    reports = []
    te.convert(model, report=reports.append, **options)
    return reports[0]


def computing():
    """Counts the reads of deferred logits."""
    original = DeferredLogits._computed
    return mock.patch.object(DeferredLogits, "_computed", autospec=True, side_effect=original)


def assert_fused(model, call=None):
    with computing() as reads:
        output = model(**call or batch())
        output.loss.backward()
    assert isinstance(output.logits, DeferredLogits)
    assert not reads.called


def assert_same(model, plain, call=None):
    assert_close(*(results(each, call or batch()) for each in (model, plain)), 1e-4)


@pytest.mark.parametrize("family", CHANGES)
def test_each_family(family):
    reports = []
    plain, model = twins(family, report=reports.append)
    assert reports[0].fused_heads == ["lm_head"]
    assert_fused(model)
    assert_same(model, plain, batch(kind="padded"))


def test_labels_and_counts():
    plain, model = twins()
    labels = batch()["labels"].clone()
    labels[0], labels[:, :4] = -100, -100
    for change in (
        dict(labels=labels),
        dict(labels=labels, num_items_in_batch=50),
        dict(num_items_in_batch=torch.tensor(7), ignore_index=int(labels[1, 5])),
        dict(shift_labels=labels.flip(1)),
        dict(shift_labels=labels[:, -7:].contiguous(), logits_to_keep=7),
    ):
        assert_fused(model, batch() | change)
        assert_same(model, plain, batch() | change)
    for change in dict(logits_to_keep=7), dict(labels=labels.float()):
        for each in plain, model:
            with pytest.raises((ValueError, RuntimeError), match=r"batch_size|Long|Float"):
                each(**batch() | change)
    outputs = [each(labels.abs() % 9, shift_labels=labels) for each in (model, plain)]
    assert outputs[0].keys() == outputs[1].keys()
    assert type(outputs[0].logits) is torch.Tensor


@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_second_loss_on_the_logits(family, mixed):
    grads = []
    for model in twins(family):
        with torch.autocast(DEVICE, torch.bfloat16, mixed):
            loss, logits = model(**batch(), return_dict=False)[:2]
        logits = logits.float()
        logits[:, 0] *= 2
        (loss + logits.square().mean()).backward()
        grads.append({name: each.grad for name, each in model.named_parameters()})
    assert_close(*grads, 0.1 if mixed else 1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_read_as_a_plain_tensor_does(mode):
    plain, model = twins()
    expected = plain(**batch()).logits.detach()
    for read in (
        lambda t: t[:],
        lambda t: t.double(),
        lambda t: t.data,
        lambda t: torch.cat([t[:1], t[1:]]),
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_numpy(t.numpy(force=True)),
        lambda t: pickle.loads(pickle.dumps(t)),
        copy.deepcopy,
    ):
        with mode():
            logits = model(**batch()).logits
        assert relative_error(read(logits), expected) < 1e-4
    assert repr(logits).startswith("tensor([[[")
    assert logits.data_ptr() == logits[0].data_ptr()


def test_logits_are_those_from_before_the_optimizers_step():
    plain, model = twins()
    output = model(**batch())
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
    assert relative_error(output.logits, plain(**batch()).logits) < 1e-4


def test_a_frozen_head_is_not_copied_and_must_not_change():
    plain, model = twins()
    for each in plain, model:
        each.lm_head.requires_grad_(False)
    assert_same(model, plain)
    with Allocations() as seen:
        output = model(**batch())
    assert tuple(model.lm_head.weight.shape) not in seen.shapes
    model.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        output.logits.sum()


def test_an_output_that_is_dropped_frees_its_copy_of_the_weight():
    output = twins("gemma2")[1](**batch())
    loss, weight = output.loss, weakref.ref(output.logits._call.tensors[1])
    del output
    assert loss.requires_grad
    assert weight() is None


def test_a_few_tokens_take_the_plain_head():
    plain, model = twins()
    assert type(model(**batch(tokens=4)).logits) is torch.Tensor
    assert_same(model, plain, batch(tokens=4))


def test_whoever_waits_for_the_logits_gradient_is_told():
    logits = twins()[1](**batch()).logits
    with pytest.raises(NotImplementedError, match="without labels"):
        logits.retain_grad()
    with pytest.warns(UserWarning, match="without labels"):
        logits.register_hook(lambda grad: grad)


def _hook(model):
    model.lm_head.register_forward_hook(lambda module, args, logits: 2 * logits)


def _own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def _subclass(model):
    model.__class__ = type("Mine", (type(model),), {})


@pytest.mark.parametrize(
    ("change", "reason"), [(_hook, "hook"), (_own_loss, "loss_function"), (_subclass, "subclass")]
)
def test_a_changed_model_keeps_its_own_code(change, reason):
    plain, late = twins()
    change(plain), change(late)
    early = copy.deepcopy(plain)
    assert reason in report_of(early).unfused["lm_head"]
    assert_same(early, plain)
    assert_same(late, plain)


def test_a_patched_loss_of_transformers_is_called():
    plain, model = twins()
    patch = lambda source, *_, **__: source.square().mean()  # noqa: E731
    with mock.patch("transformers.loss.loss_utils.fixed_cross_entropy", patch):
        assert_same(model, plain)


def test_an_included_head_runs_in_low_precision():
    model = families.plain()
    report = report_of(model, include_head=True, recipe=Float8CurrentScaling())
    assert "include_head" in report.unfused["lm_head"]
    output = model(**batch(), output_hidden_states=True)
    assert relative_error(output.logits, output.hidden_states[-1] @ model.lm_head.weight.T) > 1e-3


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("head", ["target_modules", "modules_to_save", None])
def test_peft(head, converts_first):
    peft = pytest.importorskip("peft")
    settings = dict(target_modules=["q_proj"], modules_to_save=[])
    settings.get(head, []).append("lm_head")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        return peft.get_peft_model(model, config)

    plain, model = map(adapted, twins())
    model = model if converts_first else te.convert(copy.deepcopy(plain), report=None)
    assert_same(model, plain)
    if head is None:
        assert_fused(model)


def test_copies_and_saved_models(tmp_path):
    plain, model = twins()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert model.config.to_dict() == plain.config.to_dict()
    torch.save(model, buffer := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False):
        assert_fused(twin)
        assert model.lm_head.weight.grad is None
        assert_same(twin, plain)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same(loaded, plain)
    prompt = batch()["input_ids"]
    assert torch.equal(*(each.generate(prompt, max_new_tokens=2) for each in (model, plain)))


def test_compiling():
    plain, model = twins()
    model.loss_function = torch.compile(model.loss_function, backend="aot_eager")
    assert_fused(model)
    model.compile(backend="eager", fullgraph=True)
    assert_same(model, plain)


def test_a_trainers_step_computes_no_logits(tmp_path):
    pytest.importorskip("accelerate")
    data = [dict(input_ids=ids, labels=ids) for ids in batch()["input_ids"].cpu()] * 2
    arguments = dict(
        per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2, bf16=True,
        use_cpu=DEVICE == "cpu", report_to=[], save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    found = []
    for model in twins("gemma2"):
        settings = transformers.TrainingArguments(tmp_path, **arguments)
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        with computing() as reads:
            loss = trainer.train().training_loss
        assert not reads.called
        found.append((loss, torch.from_numpy(trainer.predict(data).predictions)))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-2)
    assert relative_error(found[1][1], found[0][1]) < 5e-2


def _data_parallel():
    mesh, call = init_device_mesh("cpu", (2,)), batch(seed=dist.get_rank())

    def sharded(model, *units):
        for each in (*model.model.layers, *units, model):
            fully_shard(each, mesh=mesh, reshard_after_forward=True)
        return model

    for family, wrap in (
        ("llama", DistributedDataParallel),
        ("gemma2", lambda m: DistributedDataParallel(m, find_unused_parameters=True)),
        ("llama", sharded),
        ("phi", lambda m: sharded(m, m.lm_head)),
        ("llama", lambda m: sharded(m, [m.model.norm, m.lm_head])),
        ("gemma2", lambda m: sharded(m, [m.model.norm, m.model.embed_tokens, m.lm_head])),
    ):
        plain, model = map(wrap, twins(family))
        assert_fused(model, call)
        for use in (lambda out: out.loss), (lambda out: out.logits.square().mean()):
            found = []
            for each in model, plain:
                each.zero_grad()
                use(output := each(**call)).backward()
                grads = {name: p.grad for name, p in each.named_parameters()}
                whole = {k: g.full_tensor() if is_dtensor(g) else g for k, g in grads.items()}
                found.append(whole | dict(logits=output.logits))
            assert_close(*found, 1e-4)
    return True


def test_ddp_and_fsdp2():
    assert run_ranks(2, _data_parallel, imports=SLOW_IMPORTS) == [True, True]
