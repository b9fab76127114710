"""Tiny networks, and the check that every reader of the engine must pass."""

import copy

import numpy as np
import torch
import transformers
from tiny_models import shaken

from lmbook.infer.decoding import plain_logits
from lmbook.infer.int8 import Int8Weight, to_int8
from lmbook.model.gpt import GPT, GPTConfig


def ours(style="modern", **shape):
    torch.manual_seed(0)
    shape = {"vocab_size": 101, "block_size": 128, "layers": 2, "heads": 2, "width": 64, "mlp_width": 88} | shape
    return shaken(GPT(GPTConfig(style, **shape)), 0.1)


def stock(design, **settings):
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(design, **sizes | ends | settings)
    return shaken(transformers.AutoModelForCausalLM.from_config(config), 0.1)


def check_reader(reader, model, steps=14, tolerance=2e-4):
    """Rows grow, leave, come back, lose their start and branch off one another, at random."""
    random, rows, left = np.random.default_rng(0), {}, []
    for step in range(steps):
        for number in range(random.integers(not rows, 3)):
            start = [[], *rows.values(), *left][random.integers(1 + len(rows) + len(left))][: random.integers(70)]
            rows[step, number] = start + random.integers(1, 101, random.integers(not start, 40)).tolist()
        logits = reader(rows)
        assert len(logits)
        np.testing.assert_allclose(logits, plain_logits(model, [*rows.values()][: len(logits)]), atol=tolerance)
        for key in [*rows][: len(logits)]:
            rows[key] = [*rows[key][5 if random.random() < 0.1 and len(rows[key]) > 5 else 0 :], step + 1]
            if random.random() < 0.2:
                left.append(rows.pop(key))


def rounded(model, kernels=True):
    """`model` in int8, and a copy that holds the same numbers as floats."""
    plain, small = copy.deepcopy(model), to_int8(model, kernels)
    for weight, other in zip(plain.parameters(), small.parameters(), strict=True):
        if isinstance(other, Int8Weight):
            assert 0 < (other.floats() - weight).norm() < 0.01 * weight.norm()
            weight.copy_(other.floats())
    return small, plain
