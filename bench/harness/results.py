"""The shape of results.json, and the names that it uses."""

import statistics
from collections.abc import Iterable
from typing import NotRequired, TypedDict

MEASURES = {"call": "Time per call from Python", "gpu": "Time on the GPU"}
VARIANTS = {
    "covey": "covey",
    "shared": "covey, shared storage",
    "plan": "covey plan",
    "table": "covey table",
    "torch": "torch.mm loop",
    "cublas": "cuBLAS",
    "ampere-copy": "CUTLASS Ampere, copy",
    "ampere": "CUTLASS Ampere",
    "hopper": "CUTLASS Hopper",
}
# covey's own variants: a list, with and without shared storage, and the two sources that stay on
# the GPU.
RESIDENT_SOURCES = ("plan", "table")
SOURCES = ("covey", "shared", *RESIDENT_SOURCES)
# The entries under the measure "c", which is host time from C. The measure "host" has one entry,
# "plan": the host time of plan.run() from Python.
COVEY_C_CALLS = {
    "list": "list call",
    "create": "make a plan",
    "rebind": "rebind",
    "run": "run a plan",
    "table-call": "table call",
}
C_CALLS = COVEY_C_CALLS | {
    "launch": "empty launch",
    "eight-copies": "8 copies + launch",
    "packed-copy": "1 packed copy + launch",
}
# The entries under the measures "train", which is forward plus backward, and "tf32".
TRAINING_VARIANTS = {
    "covey": VARIANTS["covey"],
    "covey-tf32": "covey, TF32",
    "torch": VARIANTS["torch"],
    "torch-tf32": "torch.mm loop, TF32",
}
# The entries under the measures "ragged" and "ragged-host". Each entry's kernel names its call.
RAGGED_VARIANTS = {"covey": "covey", "torch": "torch", "deepgemm": "DeepGEMM"}
ATTENTION_MEASURES = {"attention": "forward", "attention-bwd": "backward"}
# The entries under those measures. Each entry's kernel names its call.
ATTENTION_VARIANTS = {
    "covey": "covey",
    "covey-list": "covey, list",
    "covey-deterministic": "covey, deterministic",
    "torch": "torch",
    "cudnn": "cuDNN",
    "flash3": "FlashAttention-3",
}
# The entries under the measure "experts". Each entry's kernel names its experts_implementation.
EXPERTS_VARIANTS = {"covey": "covey", "transformers": "transformers"}
CPU_MEASURES = {"cpu-one": "one thread", "cpu-all": "all cores"}
# The entries under those measures. Each entry's kernel names its call, or covey's kernels.
CPU_VARIANTS = {
    "covey": "covey",
    "mkl": "MKL batch",
    "openblas": "OpenBLAS loop",
    "torch": "torch loop",
}
# A case that is timed on a GPU under one of these is compared with its floor.
MEASURES_WITH_A_FLOOR = ("gpu", "ragged", "experts", *ATTENTION_MEASURES)
# Under this floor a launch costs more than the work, so the distance from it says nothing.
LAUNCH_BOUND_US = 1.0


class Entry(TypedDict, total=False):
    """One variant under one measure: either its times, or why it has none."""

    us: float
    rounds_us: list[float]
    kernel: str
    families: int  # How many kernel families the call launches.
    threads: int  # In the CPU suite.
    scratch_bytes: int  # Peak device memory of a call, beyond its output.
    peak_bytes: int  # Of a training step, beyond the weights and their gradients.
    absent: str  # "missing", "refused", "wrong" or "failed"
    reason: str


class Verdict(TypedDict):
    unit: str  # "x" for a speed-up, "us" for a time, "MB" for memory, "share" of a peer's memory
    bar: float
    goal: NotRequired[float]
    value: float
    bar_met: NotRequired[bool]
    goal_met: NotRequired[bool]


class CaseResult(TypedDict):
    name: str
    dtype: str
    problems: int
    floor_us: float | None
    measures: dict[str, dict[str, Entry]]
    targets: dict[str, Verdict]


class Environment(TypedDict):
    device: str
    versions: dict[str, str]


class Results(TypedDict):
    environment: Environment
    method: dict[str, float | str | None]
    cases: list[CaseResult]
    host_cases: NotRequired[list[CaseResult]]
    training_cases: NotRequired[list[CaseResult]]
    ragged_cases: NotRequired[list[CaseResult]]
    attention_cases: NotRequired[list[CaseResult]]
    cpu_environment: NotRequired[Environment]
    cpu_cases: NotRequired[list[CaseResult]]
    experts_cases: NotRequired[list[CaseResult]]


def all_cases(results: Results) -> list[CaseResult]:
    lists = results["cases"] + results.get("host_cases", []) + results.get("training_cases", [])
    lists += results.get("cpu_cases", [])
    layers = results.get("attention_cases", []) + results.get("experts_cases", [])
    return lists + results.get("ragged_cases", []) + layers


def timed_entry(rounds_us: list[float]) -> Entry:
    return {"us": statistics.median(rounds_us), "rounds_us": [round(us, 2) for us in rounds_us]}


class MissingPeerError(Exception):
    """The variant cannot run in this build or on this device."""


def absent_entry(error: MissingPeerError | NotImplementedError) -> Entry:
    absent = "missing" if isinstance(error, MissingPeerError) else "refused"
    return {"absent": absent, "reason": str(error)}


def family_count(kernels: Iterable[str]) -> int:
    """A kernel's name starts with its family's, as in wide_128x256."""
    return len({name.partition("_")[0] for name in kernels})


def speedup_over_best_peer(entries: dict[str, Entry]) -> float | None:
    peers = [
        entry["us"] for name, entry in entries.items() if "us" in entry and name not in SOURCES
    ]
    covey_us = entries.get("covey", {}).get("us")
    return min(peers) / covey_us if covey_us and peers else None


def variants_under(results: Results, measure: str) -> list[str]:
    seen = {variant for case in results["cases"] for variant in case["measures"].get(measure, {})}
    return [variant for variant in VARIANTS if variant in seen]
