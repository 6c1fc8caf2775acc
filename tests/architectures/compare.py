"""Runs a model with covey and with its eager code, and judges the difference."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import set_seed

import covey

from .inputs import Inputs, as_prompts

MATCHES, REFUSED, OWN_ATTENTION, NOT_BUILT = "matches", "refused", "own attention", "not built"
AS_DEFAULT, WRONG, ERROR = "matches its default", "wrong", "error"
TOLERANCE = 1e-3  # Of a result's norm, in f32.
# A gradient that is 0 but for rounding, like that of the keys' bias, is judged beside the others.
SMALLEST_SHARE = 0.01

Results = dict[str, Tensor]


class Verdict(NamedTuple):
    status: str
    detail: str = ""  # The checks that passed, or else the reason.
    model: str = ""
    inputs: str = ""
    calls: int = 0  # Of covey, in one forward pass.
    difference: float = 0.0


def reason_of(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message} ({place.filename.rpartition('/')[2]}:{place.lineno})"


def _tensors_in(value: Any, name: str = "output") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
        # Some models rule a class out with the lowest number.
        yield name, value.masked_fill(value.abs() > 1e30, 0)
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not str(key).endswith("attentions"):  # Only eager code forms the weights.
                yield from _tensors_in(each, f"{name}.{key}")


def _outputs(model: Any, inputs: Inputs) -> Results:
    set_seed(1)
    return dict(_tensors_in(model(**{name: x.clone() for name, x in inputs.items()})))


@torch.no_grad()
def forward(model: Any, inputs: Inputs) -> Results:
    return _outputs(model, inputs)


def backward(model: Any, inputs: Inputs) -> Results:
    outputs = _outputs(model, inputs).values()
    torch.manual_seed(2)
    loss = torch.stack([(x * torch.randn(x.shape).to(x)).sum() for x in outputs]).sum()
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name: x for name, x in zip(weights, gradients, strict=True) if x is not None}


def generation(model: Any, inputs: Inputs, cache: str | None = None) -> Results:
    prompts = as_prompts(inputs, model.config.is_encoder_decoder)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    if cache is not None:
        prompts |= {"cache_implementation": cache, "disable_compile": True}
    set_seed(1)
    output = model.generate(**prompts, **options, output_logits=True, return_dict_in_generate=True)
    return dict(_tensors_in(output["logits"]))


@contextlib.contextmanager
def _through(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Each attention call goes to wrapper(function, ...)."""
    names = "batched_attention", "varlen_attention"
    wrapped: dict[str, Any] = {
        name: functools.partial(wrapper, getattr(covey, name)) for name in names
    }
    with mock.patch.multiple(covey, **wrapped):
        yield


@contextlib.contextmanager
def _training(model: Any) -> Iterator[None]:
    buffers = {name: x.clone() for name, x in model.named_buffers()}
    try:
        model.train()
        yield
    finally:
        model.eval()
        model.load_state_dict(buffers, strict=False)  # Batch norms have moved theirs.


def dropout(model: Any, inputs: Inputs) -> Results:
    """No two generators drop the same weights, so each dropout becomes a product with 1 - p."""

    def in_torch(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return x * (1 - p) if training else x

    def in_covey(function: Any, *args: Any, dropout: float = 0.0, **options: Any) -> Any:
        result = function(*args, **options)
        if options.get("return_lse"):
            return in_torch(result[0], dropout), result[1]
        return in_torch(result, dropout)

    sdpa = torch.nn.functional.scaled_dot_product_attention

    def in_sdpa(*args: Any, dropout_p: float = 0.0, **options: Any) -> Tensor:
        return in_torch(sdpa(*args, **options), dropout_p)

    patched = mock.patch.multiple(
        torch.nn.functional, dropout=in_torch, scaled_dot_product_attention=in_sdpa
    )
    with _training(model), _through(in_covey), patched:
        return forward(model, inputs)


def _difference(got: Results, expected: Results, share: float = 0) -> tuple[float, str]:
    """The largest, and whose it is."""
    if {k: x.shape for k, x in got.items()} != {k: x.shape for k, x in expected.items()}:
        return torch.inf, "the shapes"
    norms = {name: float(x.norm()) for name, x in expected.items()}
    floor = share * max(norms.values()) + 1e-30
    return max(
        (float((got[name] - x).norm().nan_to_num(torch.inf)) / max(norms[name], floor), name)
        for name, x in expected.items()
    )


def is_finite(results: Results) -> bool:
    return bool(results) and all(x.isfinite().all() for x in results.values())


def _calls_of_covey(model: Any, inputs: Inputs) -> tuple[int, Results]:
    """Their number, and the results if each gives every key that it sees the same weight."""
    calls = []

    def blurred(function: Any, *args: Any, **options: Any) -> Tensor:
        calls.append(function)
        return function(*args, **options | {"scale": 0.0})  # type: ignore[no-any-return]

    with _through(blurred):
        results = forward(model, inputs)
    return len(calls), results


def compare(ours: Any, eager: Any, inputs: Inputs) -> Verdict:
    """A check that the eager code cannot run is left out."""
    calls, blurred = _calls_of_covey(ours, inputs)
    checks: dict[str, Callable[[Any, Inputs], Results]] = {"forward": forward}
    if calls:
        checks |= {"backward": backward, "dropout": dropout}
    if eager.can_generate():
        checks["generation"] = generation
        checks["static cache"] = functools.partial(generation, cache="static")
    passed, largest = [], 0.0
    for name, check in checks.items():
        try:
            expected = check(eager, inputs)
        except Exception:
            expected = {}
        if not is_finite(expected):
            if name == "forward":
                return Verdict(WRONG, "the reference gives no finite result", calls=calls)
            continue
        share = SMALLEST_SHARE if check is backward else 0
        difference, whose = _difference(check(ours, inputs), expected, share)
        if not difference <= TOLERANCE:
            return Verdict(WRONG, f"{name}: {whose} is off by {difference:.1e}", calls=calls)
        if name == "forward" and calls and _difference(blurred, expected)[0] <= 2 * TOLERANCE:
            return Verdict(NOT_BUILT, "its attention scores hardly reach its outputs", calls=calls)
        passed.append(name)
        largest = max(largest, difference)
    if {"backward", "dropout"} <= set(passed):
        with _training(ours):
            if not is_finite(backward(ours, inputs)):
                return Verdict(WRONG, "dropout: a gradient is not finite", calls=calls)
    status = MATCHES if calls else OWN_ATTENTION
    return Verdict(status, ", ".join(passed), calls=calls, difference=largest)
