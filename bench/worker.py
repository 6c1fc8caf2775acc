"""The process that uses the device. It sends what it is doing, and each result, down a pipe."""

import faulthandler
import platform
import sys
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import covey
from bench import (
    attention_suite,
    attention_variants,
    experts_suite,
    ragged_suite,
    ragged_variants,
    training_suite,
)
from bench.attention_cases import AttentionCase
from bench.experts_cases import ExpertsCase
from bench.host_suite import time_plan_run
from bench.list_cases import ListCase
from bench.list_operands import Operands
from bench.list_suite import run_measure
from bench.peer_library import PeerLibrary
from bench.ragged_cases import RaggedCase
from bench.results import (
    ATTENTION_MEASURES,
    EXPERTS_VARIANTS,
    RESIDENT_SOURCES,
    VARIANTS,
    CaseResult,
    Entry,
    Environment,
)
from bench.timing import BURSTS_PER_ROUND

Case = ListCase | RaggedCase | AttentionCase | ExpertsCase


@dataclass(frozen=True)
class Settings:
    device: str
    variants: list[str]
    rounds: int
    peer_library: Path


@dataclass(frozen=True)
class Activity:
    case: str
    measure: str
    variant: str


def common_versions() -> dict[str, str]:
    return {
        "covey": covey.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def _environment(device: str, library: PeerLibrary) -> Environment:
    versions = common_versions()
    if device == "cpu":
        return {"device": f"CPU, {torch.get_num_threads()} threads", "versions": versions}
    versions |= {"CUDA": str(torch.version.cuda), **library.versions}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


def _variants_by_measure(case: Case, settings: Settings) -> dict[str, list[str]]:
    if isinstance(case, RaggedCase):
        return {case.measure: ragged_variants.variants_of(case, settings.variants)}
    if isinstance(case, AttentionCase):
        return {case.measure: attention_variants.variants_of(case, settings.variants)}
    if isinstance(case, ExpertsCase):
        return {"experts": [name for name in EXPERTS_VARIANTS if name in settings.variants]}
    chosen = [name for name in settings.variants if name in VARIANTS]
    host = {"host": [name for name in chosen if name == "plan"]}
    call = {"call": [name for name in chosen if name not in RESIDENT_SOURCES]}
    # These differ from their neighbours only on the host.
    gpu = {"gpu": [name for name in chosen if name not in ("shared", "ampere-copy")]}
    if case.only == "host":
        return host
    if case.only:
        return {case.only: training_suite.variants_of(case.only, chosen)}
    return call | gpu | host if settings.device == "cuda" else call


def _problem_count(case: Case) -> int:
    if isinstance(case, AttentionCase):
        return len(case.q_lengths)
    if isinstance(case, ExpertsCase):
        return case.experts
    return len(case.rows if isinstance(case, RaggedCase) else case.sizes)


def _run_case(
    case: Case,
    settings: Settings,
    library: PeerLibrary,
    failures: dict[Activity, str],
    pipe: Connection,
) -> CaseResult:
    def announce(measure: str, variant: str) -> None:
        pipe.send(("running", Activity(case.name, measure, variant)))

    device = torch.device(settings.device)
    operands = (
        Operands(case, device) if isinstance(case, ListCase) and case.only != "host" else None
    )
    measures = {}
    for measure, names in _variants_by_measure(case, settings).items():
        entries = {
            name: Entry(absent="failed", reason=reason)
            for name in names
            if (reason := failures.get(Activity(case.name, measure, name)))
        }
        healthy = [name for name in names if name not in entries]
        if isinstance(case, RaggedCase):
            entries |= ragged_suite.run_measure(
                case, healthy, device, settings.rounds, partial(announce, measure)
            )
        elif isinstance(case, AttentionCase):
            entries |= attention_suite.run_measure(
                case, healthy, device, settings.rounds, partial(announce, measure)
            )
        elif isinstance(case, ExpertsCase):
            entries |= experts_suite.run_measure(
                case, healthy, device, settings.rounds, partial(announce, measure)
            )
        elif operands and case.only:
            entries |= training_suite.run_measure(
                measure, healthy, operands, settings.rounds, partial(announce, measure)
            )
        elif operands and measure != "host":
            entries |= run_measure(
                measure, healthy, operands, library, settings.rounds, partial(announce, measure)
            )
        elif healthy:
            announce(measure, "plan")
            entries["plan"] = time_plan_run(case, device, settings.rounds * BURSTS_PER_ROUND)
        measures[measure] = entries
        pipe.send(("running", None))
    has_floor = settings.device == "cuda" and measures.keys() & {
        "gpu",
        "ragged",
        "experts",
        *ATTENTION_MEASURES,
    }
    return {
        "name": case.name,
        "dtype": case.dtype,
        "problems": _problem_count(case),
        "floor_us": case.floor_us if has_floor else None,
        "measures": measures,
        "targets": {},
    }


def work(
    cases: list[Case], settings: Settings, failures: dict[Activity, str], pipe: Connection
) -> None:
    faulthandler.enable()
    if settings.device == "cuda" and not torch.cuda.is_available():
        pipe.send(("error", "torch finds no GPU; `--suite cpu` and `--device cpu` need none"))
        sys.exit(1)
    try:
        library = PeerLibrary(settings.peer_library)
        pipe.send(("environment", _environment(settings.device, library)))
        for case in cases:
            pipe.send(("case", _run_case(case, settings, library, failures, pipe)))
    except Exception as error:
        pipe.send(("error", f"{type(error).__name__}: {error}".splitlines()[0]))
        raise
