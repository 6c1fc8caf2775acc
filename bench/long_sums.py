"""Few outputs with a long K, thin products and very many groups, beside torch's fastest call."""

import sys

from bench.harness.comparing import Case, run_as_command
from bench.works import batched, listed, tiny_groups, trained, weight_gradient

CASES = [
    Case(listed, (8, 64, 64, 100_000, "f32", "tn")),
    Case(listed, (8, 128, 128, 200_000, "bf16", "tn")),
    Case(listed, (16, 32, 32, 50_000, "f64", "tn")),
    Case(listed, (1, 512, 512, 131_072, "bf16", "tn")),
    Case(listed, (1, 1, 4096, 14_336, "bf16", "nt")),
    Case(listed, (8, 1, 4096, 4096, "f32", "nn")),
    Case(listed, (2, 8192, 8, 8192, "f32", "nn")),
    Case(listed, (2, 4, 4096, 8192, "f64", "nt")),
    Case(listed, (2, 16_384, 1, 8192, "f16", "tn")),
    Case(listed, (1, 8, 8, 10_000_000, "bf16", "tn")),
    Case(listed, (1, 1, 1, 50_000_000, "f32", "nn")),
    Case(trained, (4, 100_000, 128, 128, "f32")),
    Case(batched, (65_536, 1, 1, 128, "f32", "nn")),
    Case(weight_gradient, (8, 1_000_000, 128, 128, "bf16", 1.5)),
    Case(weight_gradient, (16, 1_000_000, 64, 64, "f32", 1.5)),
    Case(weight_gradient, (200, 1_000_000, 128, 128, "bf16", 3)),
    Case(tiny_groups, (1_000_000, 4, 16, 16, "bf16")),
]


if __name__ == "__main__":
    sys.exit(run_as_command(__doc__, CASES))
