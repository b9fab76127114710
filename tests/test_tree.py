"""Rows that begin alike are computed as trees, and give what their padded rows would."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from saved import weights
from tiny_models import QUESTIONS, chat_folder, shaken, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

import lmbook
from lmbook.batches import IGNORE, pad_rows
from lmbook.fast import llama, strips
from lmbook.hardware.devices import Hardware
from lmbook.hf import tree
from lmbook.presets import make_recipe
from lmbook.tasks import causal, objectives
from lmbook.tasks.finetune import make_task

SHAPE = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 40}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
MIXED = {"sliding_window": 6, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
DESIGNS = [(name, {}) for name in tree.NO_WINDOW + tree.ONE_WINDOW + tree.WINDOW_BY_LAYER]
DESIGNS += [(name, {"sliding_window": 6}) for name in (*tree.ONE_WINDOW, "llama")]  # Llama pays it no heed
DESIGNS += [(name, MIXED) for name in tree.WINDOW_BY_LAYER]
DESIGNS += [("gpt2", {"attn_implementation": "eager"}), ("llama", {"attn_implementation": "eager"})]
RUN = {"steps": 4, "batch_size": 6, "precision": "fp32", "device": "cpu", "sample_every": 0, "log_every": 1}
RUN |= {"valid_fraction": 0.2}


def batch_of(rows):
    """Each row is its ids, and how many of them are the prompt."""
    targets = [[IGNORE] * (prompt - 1) + ids[prompt:] for ids, prompt in rows]
    return {"inputs": pad_rows([ids[:-1] for ids, _ in rows], 0), "targets": pad_rows(targets, IGNORE)}


def branching():
    """A system prompt, two answers to one question, a row twice, one that goes on from another, and a stranger."""
    random = np.random.default_rng(0)
    system, one, two, three = (random.integers(1, 50, size).tolist() for size in (14, 9, 12, 20))
    rows = [(system + one, 17), (system + one[:3] + two, 17), (three, 4), (system + two, 20), (system + one, 17)]
    return batch_of([*rows, (system + one + two, 10), (system + three, 30)])


def tensors(batch):
    return {key: torch.tensor(values) for key, values in batch.items()}


def model_of(design, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(design, **SHAPE | settings))
    return shaken(model, 5 / model.config.hidden_size).requires_grad_()


def gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize(("design", "settings"), DESIGNS, ids=str)
def test_a_tree_gives_the_stock_loss_and_gradients(design, settings, monkeypatch):
    model, rows, read = model_of(design, **settings), tensors(branching()), []
    plain = F.cross_entropy(model(rows["inputs"], use_cache=False).logits.mT, rows["targets"], reduction="sum")
    expected = gradient(plain, model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape))
    assert tree.reads_trees(model.config)
    for widest, trees in ((8192, 1), (56, 3)):
        monkeypatch.setattr(tree, "WIDEST", widest)
        guesses = objectives.next_token(model, tensors(tree.with_trees(branching(), 1024)))
        assert read[-1][0] == trees and read[-1].numel() < 0.8 * rows["inputs"].numel()
        assert torch.equal(guesses.targets, rows["targets"][rows["targets"] != IGNORE])  # the head sees no others
        torch.testing.assert_close(loss := guesses.loss(), plain)
        assert (gradient(loss, model) - expected).norm() < 1e-5 * expected.norm()


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=9), st.integers(1, 30)), min_size=1, max_size=12))
def test_each_target_sees_its_own_row_and_nothing_else(rows):
    rows = [([1] * 20 * (prompt % 4 > 0) + [0, *ids, 0], prompt) for ids, prompt in rows]
    batch = batch_of([(ids, min(prompt, len(ids))) for ids, prompt in rows])  # some rows have no target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "WIDEST", 40)
        laid = tree.with_trees(batch, 1024)
    if laid is batch:
        return
    assert laid["tree_ids"].size < batch["inputs"].size and laid["tree_ids"].shape[1] <= 40
    for (row, column), place in zip(np.argwhere(batch["targets"] != IGNORE), laid["tree_places"], strict=True):
        number, query = divmod(place, laid["tree_ids"].shape[1])
        seen = np.flatnonzero(laid["tree_ends"][number, : query + 1] > query)
        assert laid["tree_ids"][number, seen].tolist() == batch["inputs"][row, : column + 1].tolist()
        assert laid["tree_positions"][number, seen].tolist() == list(range(column + 1))


@pytest.mark.parametrize(
    ("count", "shared", "own", "widths"),
    [
        (16, 3, 60, None),
        (4, 100, 2000, None),
        (2, 9000, 10, None),
        (512, 30, 30, range(100, 300)),
        (16, 2000, 20, range(2300, 2340)),
    ],
)
def test_trees_stay_narrow_and_unrelated_rows_stay_rows(count, shared, own, widths):
    random = np.random.default_rng(0)
    batch = batch_of([([7] * shared + random.integers(9999, size=own).tolist(), shared) for _ in range(count)])
    laid = tree.with_trees(batch, 1152)
    assert laid["tree_ids"].shape[1] in widths if widths else laid is batch


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_tree_that_barely_pays_keeps_no_more_memory_than_its_rows(half, attention, monkeypatch):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    model = model_of("llama", hidden_size=128, intermediate_size=320, attn_implementation=attention, **heads)
    strips.use_strips(model.train())
    rest, masked, attend = np.random.default_rng(0).integers(50, size=(8, 64)).tolist(), [], strips.attend_in_strips
    monkeypatch.setattr(strips, "attend_in_strips", lambda *qkv, mask: masked.append(mask) or attend(*qkv, mask=mask))
    batches = (batch_of([([7] * shared + row[shared:], 60) for row in rest]) for shared in range(60))
    batch = next(batch for batch in batches if "tree_ids" in tree.with_trees(batch, tree.par_of(model)))

    def measure(batch):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), torch.autocast("cpu", enabled=half):
            loss = objectives.next_token(model, tensors(batch)).loss()
        return sum(kept.values()), gradient(loss, model)

    (padded, expected), (shared, found) = measure(batch), measure(tree.with_trees(batch, tree.par_of(model)))
    assert shared <= padded and (found - expected).norm() < (0.05 if half else 1e-5) * expected.norm()
    assert any(mask is not None for mask in masked) == (half and attention == "sdpa")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat"), max_position_embeddings=128)


@pytest.fixture
def grown(monkeypatch):
    """Whether the model was training, for each pass through trees."""
    passes = []
    spy = lambda model, batch: passes.append(model.training) or tree.tree_guesses(model, batch)  # noqa: E731
    monkeypatch.setattr(llama, "tree_guesses", spy)
    return passes


def by_rank(logits, targets):
    """A loss that depends on the order of the targets."""
    return F.cross_entropy(logits, targets, reduction="none") * torch.linspace(0.5, 1.5, len(targets))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": by_rank},
        {"lora": True, "add_tokens": "<A>", "micro_batch": 3},
        {"gradient_checkpointing": True, "lora": False},
    ],
    ids=["own loss", "lora in pieces", "checkpointing"],
)
def test_a_run_learns_from_trees_what_it_learns_from_rows(chat, grown, monkeypatch, options):
    ours = lmbook.finetune(QUESTIONS, model=chat, **RUN | options)
    assert sum(grown) == (8 if "micro_batch" in options else 4) and not all(grown)  # held-out rows too
    grown.clear()
    monkeypatch.setattr(causal, "reads_trees", lambda config: False)
    plain = lmbook.finetune(QUESTIONS, model=chat, **RUN | options)
    assert not grown
    for name in ("tokens", "loss", "grad_norm", "valid_loss"):
        found, expected = ([row.get(name, 0) for row in run.metrics] for run in (ours, plain))
        assert found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=2e-4)


def test_a_run_on_trees_resumes_exactly(chat, grown):
    straight = lmbook.finetune(QUESTIONS, model=chat, **RUN)
    paused = lmbook.finetune(QUESTIONS, model=chat, **RUN, callbacks=[lambda step: step.step == 2 and step.stop()])
    assert paused.status.state == "stopped"
    torch.testing.assert_close(weights(paused.resume()), weights(straight), rtol=0, atol=0)
    assert sum(grown) == 8


def test_a_design_that_would_misread_a_tree_gets_rows(grown):
    folder = chat_folder(Path("mpt"), design="mpt", tokenizer=tiny_tokenizer(), max_seq_len=128)
    run = lmbook.finetune(QUESTIONS, model=folder, **RUN)
    assert run.status.state == "finished" and not grown
    assert not tree.reads_trees(AutoConfig.for_model("gemma3_text", use_bidirectional_attention=True))


def test_only_the_tokens_that_are_computed_count_as_arithmetic(chat):
    Path("rows.json").write_text(json.dumps(QUESTIONS), encoding="utf-8")

    def task(**options):
        recipe = make_recipe("finetune", {"data": "rows.json", "model": chat} | RUN | options)
        return make_task(recipe, Hardware(torch.device("cpu"), free_bytes=2**32))

    shared, padded = task(), task(dropout=0.1)
    assert padded.objective.lay_out is None and shared.memory_bytes < padded.memory_bytes
    assert 0.2 < shared.flops_per_token / padded.flops_per_token < 0.7
