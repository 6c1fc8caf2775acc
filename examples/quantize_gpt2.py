"""Quantise GPT-2's weights in each format, run them through covey, and compare errors and losses.

    python examples/quantize_gpt2.py [--model NAME_OR_FOLDER] [--text FILE] [--device cpu]

The four linear layers of each block are quantised by rounding, with no calibration. The embeddings,
which are the output layer too, stay in bfloat16. Needs torch and transformers.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

import covey

DEFAULT_MODEL = "openai-community/gpt2"
# The element, the rows and columns that share a scale, the scales' dtype, and the block of FP8
# activations if there are any.
FORMATS: dict[str, Any] = {
    "block FP8": ("e4m3", (128, 128), torch.float32, None),
    "block FP8, and activations": ("e4m3", (128, 128), torch.float32, (1, 128)),
    "FP8 by row": ("e4m3", (1, -1), torch.float32, None),
    "FP8 by row, and activations": ("e4m3", (1, -1), torch.float32, (1, -1)),
    "FP8 by tensor": ("e4m3", (-1, -1), torch.float32, None),
    "FP8 by tensor, and activations": ("e4m3", (-1, -1), torch.float32, (-1, -1)),
    "MXFP4": ("e2m1", (1, 32), torch.float8_e8m0fnu, None),
    "NVFP4": ("e2m1", (1, 16), torch.float8_e4m3fn, None),
    "INT4": ("int4", (1, 128), torch.bfloat16, None),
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


class Row(NamedTuple):
    title: str
    bytes: int
    loss: float
    # The norm of the error over that of the exact values, as a mean over the layers.
    weight_error: float
    product_error: float


class QuantizedLinear(nn.Module):
    def __init__(self, weights: covey.Quantized, bias: Tensor, input_block: Any) -> None:
        super().__init__()
        self.weights, self.bias, self.input_block = weights, bias, input_block

    def multiply(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows: Any = x.flatten(0, -2)
        if self.input_block is not None:
            rows = covey.quantize(rows, "e4m3", self.input_block)
        y: Tensor = covey.gemm([rows], [self.weights.mT], bias=[bias], out_dtype=dtype)[0]
        return y.view(*x.shape[:-1], -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.bias, x.dtype)


def bytes_in(weights: covey.Quantized) -> int:
    tensors = weights.data, weights.scales, weights.global_scale
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual - exact).norm() / exact.norm())


@torch.no_grad()
def compare(model: nn.Module, tokens: Tensor) -> Iterator[Row]:
    """It alters the model. Products are compared on the inputs that each layer had at first."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Conv1D)}
    inputs: dict[nn.Module, Tensor] = {}
    for layer in layers.values():
        layer.register_forward_pre_hook(lambda module, given: inputs.update({module: given[0]}))
    size = sum(layer.weight.nbytes for layer in layers.values())
    yield Row("bfloat16", size, model(tokens, labels=tokens).loss.item(), 0, 0)
    products = {name: inputs[x].float() @ x.weight.float() for name, x in layers.items()}
    for title, (element, block, scale_dtype, input_block) in FORMATS.items():
        size, of_weights, of_products = 0, [], []
        for name, layer in layers.items():
            # GPT-2 stores [inputs, outputs], and blocks run along the inputs.
            weights = covey.quantize(layer.weight.T, element, block, scale_dtype=scale_dtype)
            linear = QuantizedLinear(weights, layer.bias, input_block)
            model.set_submodule(name, linear)
            size += bytes_in(weights)
            decoded = weights.mT.dequantize(torch.float32)
            of_weights.append(relative_error(decoded, layer.weight.float()))
            product = linear.multiply(inputs[layer], None, torch.float32)
            of_products.append(relative_error(product, products[name]))
        loss = model(tokens, labels=tokens).loss.item()
        yield Row(title, size, loss, fmean(of_weights), fmean(of_products))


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
    print(
        f"{len(ids)} tokens\n{'format':<31}{'bytes':>13}{'loss':>8}{'weights':>9}{'products':>10}"
    )
    for title, size, loss, weight_error, product_error in rows:
        print(f"{title:<31}{size:>13,}{loss:>8.3f}{weight_error:>9.2%}{product_error:>10.2%}")


if __name__ == "__main__":
    main()
