"""Large products in f32, TF32 and f64, odd pitches and uniform batches, beside torch's call."""

import sys

from bench.harness.comparing import Case, run_as_command
from bench.works import batched, listed, ragged

CASES = [
    Case(listed, (4, 4096, 4096, 4096, "tf32", "nt")),
    Case(listed, (4, 4096, 4096, 4096, "tf32", "nn")),
    Case(listed, (4, 4096, 4096, 4096, "tf32", "tn")),
    Case(listed, (4, 4096, 4096, 4096, "f32", "nn")),
    Case(listed, (4, 2048, 2048, 2048, "f64", "nn")),
    Case(listed, (4, 4096, 4100, 4100, "f16", "nn")),
    Case(batched, (512, 128, 128, 128, "bf16", "nn")),
    Case(batched, (256, 256, 256, 256, "tf32", "nn")),
    Case(batched, (1024, 64, 64, 64, "f64", "nn")),
    Case(batched, (1_000_000, 3, 3, 3, "f32", "nn")),
    Case(ragged, (8, 16_384, 4096, 1024, "tf32", "nt", 0)),
]

if __name__ == "__main__":
    sys.exit(run_as_command(__doc__, CASES))
