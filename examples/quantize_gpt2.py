"""Quantise GPT-2's weights in each format, run them through covey, and compare the losses.

    python examples/quantize_gpt2.py [--model NAME_OR_FOLDER] [--text FILE] [--device cpu]

The four linear layers of each block are quantised by rounding, with no calibration. The embeddings,
which are the output layer too, stay in bfloat16. Needs torch and transformers.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

import covey

DEFAULT_MODEL = "openai-community/gpt2"
# The element, the rows and columns that share a scale, and the scales' dtype.
FORMATS: dict[str, Any] = {
    "block FP8": ("e4m3", (128, 128), torch.float32),
    "FP8 by row": ("e4m3", (1, -1), torch.float32),
    "MXFP4": ("e2m1", (1, 32), torch.float8_e8m0fnu),
    "NVFP4": ("e2m1", (1, 16), torch.float8_e4m3fn),
    "INT4": ("int4", (1, 128), torch.bfloat16),
}
TEXT = """\
The ferry left the harbour a little after six, when the light was still grey and the gulls had not \
yet found the fishing boats. Most of the passengers were people who made the crossing every day. \
They sat in the same seats, opened the same newspapers, and did not look up when the engine \
changed its note at the end of the sea wall. The few visitors stood on deck in the cold and took \
photographs of the town as it grew smaller behind them.

The island has about four hundred people, one school and two shops. For most of its history it \
lived on fish and sheep, and the young people left as soon as they were old enough to find work on \
the mainland. That began to change ten years ago, when a cable was laid under the water and it \
became possible to work from home. Since then the number of children in the school has doubled, \
and the price of a house has risen so far that some of the older families can no longer afford one.

"We wanted people to come, and they came," said the woman who runs the post office. "Now we have \
to decide what kind of place this is going to be." She has lived here all her life, and she can \
remember a winter when the boat did not sail for nineteen days. The shop ran out of flour in the \
first week. In the second week the farmers began to share out their potatoes, and by the third \
nobody was keeping count of who owed what to whom.

The council will meet next month to vote on a plan for twelve new homes, to be built on a field \
behind the church and rented only to people who live on the island all year. Not everyone is in \
favour. Some say that the road is too narrow, and others that the water supply is already at its \
limit in a dry summer. But almost everybody agrees that something has to be done, and that if the \
nurse and the teacher have nowhere to live, the rest of the argument will not matter very much.
"""


class QuantizedLinear(nn.Module):
    def __init__(self, weights: covey.Quantized, bias: Tensor) -> None:
        super().__init__()
        self.weights, self.bias = weights, bias

    def forward(self, x: Tensor) -> Tensor:
        [y] = covey.gemm([x.flatten(0, -2)], [self.weights.mT], bias=[self.bias])
        return y.view(*x.shape[:-1], -1)


def bytes_in(weights: covey.Quantized) -> int:
    tensors = weights.data, weights.scales, weights.global_scale
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@torch.no_grad()
def compare(model: nn.Module, tokens: Tensor) -> Iterator[tuple[str, int, float]]:
    """Each format's name, the bytes of the layers' weights, and the loss. It alters the model."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Conv1D)}
    size = sum(layer.weight.nbytes for layer in layers.values())
    yield "bfloat16", size, model(tokens, labels=tokens).loss.item()
    for title, (element, block, scale_dtype) in FORMATS.items():
        size = 0
        for name, layer in layers.items():
            # GPT-2 stores [inputs, outputs], and blocks run along the inputs.
            weights = covey.quantize(layer.weight.T, element, block, scale_dtype=scale_dtype)
            model.set_submodule(name, QuantizedLinear(weights, layer.bias))
            size += bytes_in(weights)
        yield title, size, model(tokens, labels=tokens).loss.item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a GPT-2's hub name, or a folder")
    parser.add_argument("--text", type=Path, help="a file, of which one context's length is read")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    options = parser.parse_args(argv)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    try:
        text = options.text.read_text() if options.text else TEXT
        model: Any = GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the model or the text: {error}")
    ids = tokenizer(text, truncation=True, max_length=model.config.n_positions)["input_ids"]
    if len(ids) < 2:
        parser.error("the text must have at least two tokens")

    rows = list(compare(model.to(device), torch.tensor([ids], device=device)))
    print(f"{len(ids)} tokens\n{'format':<12}{'bytes':>13}{'loss':>8}")
    for title, size, loss in rows:
        print(f"{title:<12}{size:>13,}{loss:>8.3f}")


if __name__ == "__main__":
    main()
