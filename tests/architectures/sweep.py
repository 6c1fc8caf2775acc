"""Judges one architecture, from its name."""

import logging
import signal
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import huggingface_hub.constants
import torch
import transformers

import covey

from . import small
from .compare import (
    AS_DEFAULT,
    ERROR,
    MATCHES,
    NOT_BUILT,
    OWN_ATTENTION,
    REFUSED,
    WRONG,
    Verdict,
    compare,
    forward,
    is_finite,
    reason_of,
)
from .inputs import Inputs, describe, guesses


class OutOfTime(BaseException):
    """No Exception, so that nothing takes it for a wrong guess."""


def prepare(may_download: bool) -> None:
    covey.hf.register()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False  # It is slow to load, and may use TF32.
    if not may_download:
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a checkpoint.


def _stop(*_: Any) -> None:
    raise OutOfTime


def judge(name: str, device: str, seconds: float) -> Verdict:
    signal.signal(signal.SIGVTALRM, _stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        try:
            eager, config, inputs = _small_model(name)
        except Exception as error:
            return Verdict(NOT_BUILT, reason_of(error))
        return _best_verdict(eager, config, inputs, device)
    except OutOfTime:
        return Verdict(NOT_BUILT, f"it takes over {seconds:g} seconds")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _best_verdict(eager: Any, config: Any, inputs: Inputs, device: str) -> Verdict:
    """Some models magnify rounding, but a real difference stays in f64.

    Some eager code adds a boolean mask to the scores, or gives NaN, and then the default is right.
    """
    verdict = judge_model(partial(_twin, eager, config, "covey"), eager, inputs, device)
    if verdict.status != WRONG:
        return verdict
    for attention, dtype in (
        ("eager", torch.float64),
        (None, torch.float32),
        (None, torch.float64),
    ):
        cast = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        with_covey = partial(_twin, eager, config, "covey", dtype)
        again = judge_model(with_covey, _twin(eager, config, attention, dtype), cast, device)
        if again.status in (MATCHES, OWN_ATTENTION):
            detail = again.detail + (" (in f64)" if dtype == torch.float64 else "")
            status = AS_DEFAULT if again.calls and attention is None else again.status
            return again._replace(status=status, detail=detail)
    return verdict


def _twin(eager: Any, config: Any, attention: str | None, dtype: Any = torch.float32) -> Any:
    model: Any = small.build(type(eager), config, attention)
    model.load_state_dict(eager.state_dict())
    return model.to(dtype)


def judge_model(with_covey: Callable[[], Any], eager: Any, inputs: Inputs, device: str) -> Verdict:
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            ours = with_covey()
        on_device = {name: x.to(device) for name, x in inputs.items()}
        verdict = compare(ours.to(device), eager.to(device), on_device)
        if verdict.calls and any("never call covey" in str(each.message) for each in said):
            verdict = Verdict(WRONG, "it calls covey, despite a warning that it never would")
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError) and "covey" in str(error)
        verdict = Verdict(REFUSED, str(error)) if is_refusal else Verdict(ERROR, reason_of(error))
    return verdict._replace(model=type(eager).__name__, inputs=describe(inputs))


def _small_model(name: str) -> tuple[Any, Any, Inputs]:
    """The first model, config and inputs on which the eager code, or else the default, runs."""
    errors: list[Exception] = []
    for config in small.configs_of(name):
        for kind in small.classes_of(name):
            try:
                model = small.eager_model(kind, config)
            except Exception as error:
                errors.append(error)
                continue
            torch.manual_seed(0)
            for inputs in guesses(model):
                try:
                    if is_finite(forward(model, inputs)) or is_finite(
                        forward(_twin(model, config, None), inputs)
                    ):
                        return model, config, inputs
                    errors.append(ArithmeticError("it gives no finite result"))
                except Exception as error:
                    errors.append(error)
            errors.append(ValueError("its inputs are of an unknown kind"))
    raise errors[0]
