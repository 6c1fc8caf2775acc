"""Orthogonalise every linear layer's weight of a checkpoint, as the Muon optimizer does.

    python examples/newton_schulz.py [MODEL_NAME or FILE.safetensors] [--steps N] [--device cpu]

A Newton-Schulz step is three products per matrix. A torch loop launches each of them; covey
takes three calls for the whole model. Needs torch and safetensors, and huggingface_hub for a name.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import covey

Matrices = list[torch.Tensor]

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Muon's step takes each singular value s to LINEAR s + CUBIC s^3 + QUINTIC s^5.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
# A checkpoint does not record layer types, so lookup tables are told apart by their usual names.
EMBEDDING_NAME = re.compile(r"embed|relative_attention_bias|(^|\.)(wte|wpe|shared)\.")


def covey_steps(X: Matrices, steps: int) -> Matrices:
    for _ in range(steps):
        gram = covey.gemm(X, [x.T for x in X])
        polynomial = covey.gemm(gram, gram, gram, alpha=QUINTIC, beta=CUBIC)
        X = covey.gemm(polynomial, X, X, beta=LINEAR)
    return X


def torch_steps(X: Matrices, steps: int) -> Matrices:
    results = []
    for x in X:
        for _ in range(steps):
            gram = torch.mm(x, x.T)
            polynomial = torch.addmm(gram, gram, gram, alpha=QUINTIC, beta=CUBIC)
            x = torch.addmm(x, polynomial, x, beta=LINEAR)
        results.append(x)
    return results


def linear_weights(model: str) -> dict[str, torch.Tensor]:
    path = model
    if not model.endswith(".safetensors") and not Path(model).is_file():
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(model, "model.safetensors")
    return {
        name: tensor
        for name, tensor in load_file(path).items()
        if name.endswith("weight")
        and tensor.ndim == 2
        and tensor.is_floating_point()
        and not EMBEDDING_NAME.search(name)
    }


def starting_point(weight: torch.Tensor, device: str) -> torch.Tensor:
    """Scaled so that no singular value passes 1, and wide so that its Gram matrix is small."""
    x = weight.to(device, torch.float32)
    x = x.div(x.norm().clamp_min(1e-7)).bfloat16()
    return x.T if x.shape[0] > x.shape[1] else x


def allowed_difference(from_torch: torch.Tensor, exact: torch.Tensor) -> float:
    """How far two right bfloat16 results may lie apart, in the Frobenius norm.

    Each step magnifies earlier rounding errors by up to LINEAR, depending on the spectrum, so no
    fixed figure fits. But both routes round at the same three points, so each is about as far from
    float64's result as the other: allow twice torch's distance, and one last rounding each.
    """
    last_roundings = torch.finfo(torch.bfloat16).eps * exact.norm()
    return float(2 * (from_torch.double() - exact).norm() + last_roundings)


def timed(work: Callable[[], Matrices], device: str) -> tuple[Matrices, float]:
    """The result, and the median time in seconds. One CPU run is long enough to stand alone."""
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    times = []
    for _ in range(21 if device == "cuda" else 1):
        wait()
        start = time.perf_counter()
        result = work()
        wait()
        times.append(time.perf_counter() - start)
    return result, statistics.median(times)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name, or a file")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    options = parser.parse_args(argv)
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    steps = options.steps
    if steps < 1:
        parser.error(f"--steps is {steps}; it must be at least 1")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    try:
        weights = linear_weights(options.model)
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(f"cannot read {options.model}: {error}")
    if not weights:
        parser.error(f"{options.model} has no linear layer's weight")

    X = [starting_point(weight, device) for weight in weights.values()]
    print(f"{len(X)} matrices, {steps} steps in bfloat16 on {device}", flush=True)

    from_torch, torch_time = timed(lambda: torch_steps(X, steps), device)
    from_covey, covey_time = timed(lambda: covey_steps(X, steps), device)
    from_float64 = torch_steps([x.double() for x in X], steps)
    worst = 0.0
    for name, ours, theirs, exact in zip(
        weights, from_covey, from_torch, from_float64, strict=True
    ):
        difference = float((ours.double() - theirs.double()).norm())
        allowed = allowed_difference(theirs, exact)
        if not difference <= allowed:
            print(f"{name} differs from the torch loop by {difference:.3g}; {allowed:.3g} allowed")
            return 1
        worst = max(worst, difference / allowed if allowed else 0.0)
    print(f"agrees with the torch loop: the worst matrix uses {worst:.0%} of its tolerance")

    print(f"torch loop {torch_time * 1e3:10.3f} ms")
    print(f"covey      {covey_time * 1e3:10.3f} ms, {torch_time / covey_time:.2f} times as fast")
    return 0


if __name__ == "__main__":
    sys.exit(main())
