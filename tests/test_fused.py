"""A pretrained model computed by the kernels gives what its stock module gives."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from saved import weights
from test_tree import RUN, SHAPE, batch_of, branching, tensors
from tiny_models import QUESTIONS, chat_folder, shaken
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import remove_tied_weights_from_state_dict

import lmbook
from lmbook.batches import IGNORE
from lmbook.fast import head, kernels, llama, products
from lmbook.hf.lora import add_lora, widen
from lmbook.hf.tree import FREE_PAR, with_trees
from lmbook.infer.scorer import logprobs_of

pytestmark = pytest.mark.skipif(kernels.compiler() is None, reason="the kernels need gcc or clang")

FUSED = SHAPE | {"vocab_size": 51, "head_dim": 32, "max_position_embeddings": 512}
LAYERS = {"add_norm", "attend", "swiglu", "add_norm_back", "attend_back", "swiglu_back"}
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
MIXED = {"sliding_window": 6, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
DESIGNS = [
    ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "head_dim": 96}),
    ("llama", {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    ("mistral", {"sliding_window": 6, "num_key_value_heads": 1}),
    ("qwen2", MIXED | {"rope_parameters": ROPE | {"rope_type": "yarn"}, "max_position_embeddings": 64}),
    ("qwen3", MIXED | {"rms_norm_eps": 0.01}),
]


@pytest.fixture(scope="module")
def bf16_kernels():
    """The native build, or on a processor without bf16 the same source with those instructions spelt out."""
    command = kernels.native_command(kernels.compiler())
    return kernels.load_kernels(True) or kernels.with_threads(kernels.compile_kernels(command, True, even_if_slow=True))


def model_of(design, lora=False, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(design, **FUSED | settings))
    model = shaken(model, 5 / model.config.hidden_size).requires_grad_()
    if lora:
        model = add_lora(model, 4)
        for name, weight in model.named_parameters():
            weight.data += 0.1 * torch.randn_like(weight) * ("lora_B" in name)
    return model.train()


def bushy():
    """Branches within branches, long enough that many blocks of keys are passed over."""
    random, rows = np.random.default_rng(0), [[]]
    for size in (35, 70, 66, 40):
        rows = [row + random.integers(1, 50, size).tolist() for row in rows for _ in range(1 + bool(row))]
    return batch_of([(row, 150) for row in rows])


def outcome(model, logprobs):
    """The log-probabilities, and every gradient under an uneven weighting of them."""
    weighting = torch.linspace(-1, 2, logprobs.numel()).view_as(logprobs)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return logprobs.detach(), *torch.autograd.grad((logprobs * weighting).sum(), trained)


def stock(model, batch):
    logits = model(torch.tensor(batch["inputs"]), use_cache=False).logits
    return outcome(model, -F.cross_entropy(logits.mT, torch.tensor(batch["targets"]), reduction="none"))


def fused(model, batch, bf16=False):
    with torch.autocast("cpu", enabled=bf16):
        logprobs = logprobs_of(llama.guesses_of(model, tensors(batch)), torch.tensor(batch["targets"]))
    return outcome(model, logprobs)


def assert_alike(found, expected, tolerance=1e-4):
    floor = 1e-3 * max(each.norm() for each in expected[1:])  # a bias of the keys has next to no gradient
    for ours, plain in zip(found, expected, strict=True):
        assert ours.layout == torch.strided and (ours - plain).norm() <= tolerance * max(plain.norm(), floor)


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize(("design", "settings"), DESIGNS, ids=[f"{d}{n}" for n, (d, _) in enumerate(DESIGNS)])
def test_rows_and_trees_give_the_stock_values_and_gradients(design, settings, lora, ran):
    model, batch = model_of(design, lora, **settings), branching()
    expected = stock(model, batch)
    for recompute, laid in ((False, batch), (True, with_trees(batch, FREE_PAR)), (False, with_trees(batch, 8))):
        llama.use_kernels(model, recompute)
        ran.clear()
        assert_alike(fused(model, laid), expected)
        assert ran >= LAYERS | {"cross_entropy"}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("design", "lora"), [("llama", False), ("qwen3", True)])
def test_a_deep_tree_in_either_precision_and_bit_for_bit_on_any_threads(design, lora, bf16, ran, request, monkeypatch):
    if bf16:
        library = request.getfixturevalue("bf16_kernels")
        for module in (llama, head):
            monkeypatch.setattr(module, "load_kernels", lambda bf16: library)
    model, batch, threads = model_of(design, lora), with_trees(bushy(), FREE_PAR), torch.get_num_threads()
    assert batch["tree_ids"].shape == (1, 752)
    llama.use_kernels(model)
    torch.set_num_threads(3)
    try:
        first, second = fused(model, batch, bf16), fused(model, batch, bf16)
    finally:
        torch.set_num_threads(threads)
    assert ran >= LAYERS and all(map(torch.equal, first, second))
    assert_alike(first, stock(model, batch), 0.08 if bf16 else 1e-4)


def test_more_runs_of_keys_than_the_kernel_lists(ran):
    random, trunk, rows = np.random.default_rng(0), [], []
    for _ in range(10):  # each fork leaves a twig behind, which the trunk's later tokens must not see
        trunk += random.integers(2, 50, 9).tolist()
        rows.append(([*trunk, 1, *random.integers(1, 50, 80).tolist()], 5))
    model, batch = model_of("llama"), with_trees(batch_of(rows), FREE_PAR)
    llama.use_kernels(model)
    assert_alike(fused(model, batch), stock(model, batch))
    assert len(batch["tree_ids"]) == 1 and ran >= LAYERS


def test_frozen_weights_are_read_in_bf16_and_get_neither_a_copy_nor_a_gradient(ran):
    model, batch = model_of("llama", lora=True, vocab_size=4000, hidden_size=64), branching()
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    for weight in frozen:
        weight.data = weight.data.bfloat16().float()
    expected = stock(model, batch)
    for weight in frozen:
        weight.data = weight.data.bfloat16()
    llama.use_kernels(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = fused(model, batch)
    assert_alike(found, expected)
    cast = [tuple(event.input_shapes[0]) for event in profile.events() if event.name == "aten::_to_copy"]
    assert cast and not {*cast} & {shape for w in frozen if w.ndim == 2 for shape in (w.shape, w.shape[::-1])}
    assert "large_product" in ran


@pytest.mark.parametrize("recompute", [False, True])
def test_the_numbers_that_the_memory_model_counts_are_those_that_are_kept(recompute):
    model, kept = model_of("qwen3"), []
    ids = torch.zeros(2, 64, dtype=torch.int64)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        llama.fused_hidden(llama.fusable(model), ids, torch.arange(64).expand(2, -1), ids + 64, recompute)
    each = 2 * 32 if recompute else llama.kept_numbers(llama.fusable(model))  # only the two layers' inputs, or all
    assert sum(kept) == pytest.approx(128 * each, rel=0.02)


@pytest.mark.parametrize(
    ("design", "settings", "change"),
    [
        ("llama", {"hidden_act": "gelu"}, None),
        ("llama", {"head_dim": 8}, None),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}}, None),
        ("llama", {"attention_dropout": 1e-12}, None),
        ("llama", {}, lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: 2 * out)),
        ("llama", {}, lambda model: model.model.set_submodule("layers.1.mlp", torch.nn.Identity())),
        ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, None),
    ],
    ids=["activation", "narrow heads", "rotation", "dropout", "a hook", "a swapped part", "another design"],
)
def test_what_the_kernels_do_not_know_keeps_its_stock_layers(design, settings, change, ran):
    model, batch = model_of(design, **settings), branching()
    llama.use_kernels(model)
    if change:
        change(model)
    assert_alike(fused(model, batch), stock(model, batch))
    assert "cross_entropy" in ran and not ran & LAYERS


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.k_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_nan_is_not_swallowed(name, ran):
    model = model_of("llama")
    model.get_parameter(name).data.view(-1)[5] = torch.nan
    llama.use_kernels(model)
    assert llama.guesses_of(model, tensors(branching())).loss().isnan() and "attend" in ran


def test_a_batch_with_no_target_has_no_loss():
    model, batch = model_of("llama", tie_word_embeddings=True), branching()
    llama.use_kernels(model)
    loss = llama.guesses_of(model, tensors(batch | {"targets": np.full_like(batch["targets"], IGNORE)})).loss()
    loss.backward()
    assert loss == 0 and not model.lm_head.weight.grad.any()


@given(st.tuples(*[st.sampled_from([1, 5, 6, 16, 47, 161, 200, 330])] * 3), st.tuples(*[st.booleans()] * 4))
def test_large_products_of_any_shape_are_exact(sizes, choices):
    (rows, depth, columns), (left_flipped, right_flipped, narrow, add) = sizes, choices
    left, right, wide = (torch.randint(-3, 4, shape).float() for shape in (sizes[:2], sizes[1:], (rows, columns + 5)))
    expected = wide.clone()
    expected[:, 2:-3] = left @ right + add * wide[:, 2:-3]
    left, right = left.T.contiguous().T if left_flipped else left, right.T.contiguous().T if right_flipped else right
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_suits", lambda *_: True)
        products.multiply(left, right.bfloat16() if narrow else right, wide[:, 2:-3], add)
    assert left.shape[1] == depth and torch.equal(wide, expected)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = chat_folder(tmp_path_factory.mktemp("chat"), max_position_embeddings=128, head_dim=32)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"micro_tokens": 60},
        {"lora": True, "gradient_checkpointing": True},
        {"lora": True, "add_tokens": "<A>"},
        {"lora": True, "loss": lambda logits, targets: F.cross_entropy(logits, targets, label_smoothing=0.1)},
    ],
    ids=["in pieces", "lora recomputed", "new tokens", "own loss"],
)
def test_a_run_takes_the_kernels_unless_told_not_to_and_learns_the_same(chat, ran, options):
    plain = lmbook.finetune(QUESTIONS, model=chat, kernels=False, **RUN | options | {"micro_tokens": 10_000})
    assert not ran
    ours = lmbook.finetune(QUESTIONS, model=chat, **RUN | options)
    assert ran >= LAYERS
    for name in ("loss", "grad_norm", "valid_loss"):
        found, expected = ([row.get(name, 0) for row in run.metrics] for run in (ours, plain))
        assert found == pytest.approx(expected, rel=1e-3)
    # peft rounds new adapters to the frozen weights' type, and Adam makes much of a gradient near zero.
    assert all((each - weights(plain)[name]).abs().mean() < 2e-5 for name, each in weights(ours).items())


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_on_the_kernels_resumes_exactly(chat, ran, lora):
    options, types = RUN | {"model": chat, "lora": lora, "micro_tokens": 80}, set()

    def pause(step):
        types.update(weight.dtype for weight in step.model.parameters() if not weight.requires_grad)
        if step.step == 2:
            step.stop()

    straight, paused = lmbook.finetune(QUESTIONS, **options), lmbook.finetune(QUESTIONS, **options, callbacks=[pause])
    assert paused.status.state == "stopped" and ran >= LAYERS and types == ({torch.bfloat16} if lora else set())
    torch.testing.assert_close(weights(paused.resume()), weights(straight), rtol=0, atol=0)


def test_speed_counts_the_prompts_too(chat):
    *_, first, last = lmbook.finetune(QUESTIONS, model=chat, out=Path("run"), **RUN).metrics
    # Each row's speed is all the tokens so far, over the time since training began.
    read = (last["seconds"] - first["seconds"]) / (
        last["tokens"] / last["tokens_per_second"] - first["tokens"] / first["tokens_per_second"]
    )
    assert read > 2


def test_saving_makes_no_copy_of_weights_that_were_widened_on_disk():
    model = model_of("llama").bfloat16()
    with Path("wide").open("w+b") as file:
        widen(model, file)
    to_write = remove_tied_weights_from_state_dict(model.state_dict(), model)
    assert all(to_write[name].data_ptr() == weight.data_ptr() for name, weight in model.named_parameters())
