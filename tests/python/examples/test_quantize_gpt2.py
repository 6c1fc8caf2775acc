"""The example, on a tiny random GPT-2."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import covey

WIDTH = 128
WEIGHTS = 12 * WIDTH**2


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples" / "quantize_gpt2.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.fixture
def model():
    sizes = {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 27}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, **tokens, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config).bfloat16().eval()


@torch.no_grad()
def test_each_loss_is_that_of_the_dequantised_weights(example, model, device):
    model, tokens = model.to(device), torch.randint(27, (1, 32), device=device)
    rows = {row.title: row for row in example.compare(copy.deepcopy(model), tokens)}
    assert len({row.loss for row in rows.values()}) == 1 + len(example.FORMATS)
    for title, (element, block, scale_dtype, input_block) in example.FORMATS.items():
        row, plain, errors = rows[title], copy.deepcopy(model), []
        if input_block is not None:
            # Two independent errors of one size.
            alone = rows[title.removesuffix(", and activations")]
            assert row.product_error == pytest.approx(2**0.5 * alone.product_error, rel=0.1), title
            continue
        for weight in (x for x in plain.transformer.h.parameters() if x.ndim == 2):
            weights = covey.quantize(weight.T, element, block, scale_dtype=scale_dtype)
            errors.append(
                torch.dist(weights.dequantize(torch.float32).T, weight.float())
                / weight.float().norm()
            )
            weight.copy_(weights.dequantize(torch.bfloat16).T)
        loss = plain(tokens, labels=tokens).loss.item()
        assert row.loss == pytest.approx(loss, rel=2**-9), title
        assert row.weight_error == pytest.approx(torch.stack(errors).mean().item(), rel=1e-4), title
        # Random weights pass their error on as it is.
        assert row.product_error == pytest.approx(row.weight_error, rel=0.1), title


def test_prints_each_format_s_bytes(example, model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    letters = {letter: i for i, letter in enumerate(["<|endoftext|>", *map(chr, range(97, 123))])}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    example.main(["--model", str(tmp_path), "--device", "cpu"])
    count, _, *lines = capsys.readouterr().out.splitlines()
    rows = [line.rsplit(maxsplit=4) for line in lines]
    assert count == "32 tokens"
    assert {title: int(size.replace(",", "")) for title, size, *_ in rows} == {
        "bfloat16": 2 * WEIGHTS,
        "block FP8": WEIGHTS + 4 * 12,
        "block FP8, and activations": WEIGHTS + 4 * 12,
        "FP8 by row": WEIGHTS + 4 * 9 * WIDTH,
        "FP8 by row, and activations": WEIGHTS + 4 * 9 * WIDTH,
        "FP8 by tensor": WEIGHTS + 4 * 4,
        "FP8 by tensor, and activations": WEIGHTS + 4 * 4,
        "MXFP4": WEIGHTS // 2 + WEIGHTS // 32,
        "NVFP4": WEIGHTS // 2 + WEIGHTS // 16 + 4 * 4,
        "INT4": WEIGHTS // 2 + 2 * WEIGHTS // 128,
    }
