"""Forward hooks that show covey the positions and the cache of each model that uses it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from covey.hf._cache import RUNNING, Call, cache_among, mark_of, set_mark
from covey.hf._mask import Mask

HANDLES = "_covey_hooks"  # Kept on the model, so that a copy has handles to its own hooks.


@functools.cache
def hook_models_that_choose_covey() -> None:
    """transformers tells an implementation nothing when a model chooses it."""
    for name in ("post_init", "set_attn_implementation"):
        setattr(PreTrainedModel, name, _then_update_hooks(getattr(PreTrainedModel, name)))


def _then_update_hooks(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for module in self.modules():
            if isinstance(module, PreTrainedModel):
                _update_hooks(module)
        return result

    return wrapper


def _update_hooks(model: PreTrainedModel) -> None:
    if model.config._attn_implementation != "covey":
        for handle in vars(model).pop(HANDLES, ()):
            handle.remove()
    elif HANDLES not in vars(model):
        names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        vars(model)[HANDLES] = (
            model.register_forward_pre_hook(functools.partial(_begin, names), with_kwargs=True),
            model.register_forward_hook(_end, with_kwargs=True, always_call=True),
        )


def _begin(
    names: tuple[str, ...], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    given = dict(zip(names, args, strict=False)) | kwargs
    cache = cache_among([*args, *kwargs.values()])
    use_cache = given.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config, "use_cache", False)
    checkpoints = model.training and getattr(model, "gradient_checkpointing", False)
    RUNNING.call = call = Call(
        outer=RUNNING.call,
        positions=given.get("position_ids"),
        takes_positions="position_ids" in names,
        may_cache=(cache is not None or use_cache) and not checkpoints,
        packed_before=mark_of(cache),
    )
    # generate() and some outer models make the masks beforehand.
    masks = given.get("attention_mask")
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Mask):
            mask.call, mask.shared = call, None


def _end(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    call = RUNNING.call
    if call is None:  # An earlier hook has raised.
        return
    RUNNING.call = call.outer
    if call.packed is None:
        return
    results = output.values() if isinstance(output, dict) else output
    returned = list(results) if isinstance(output, (dict, tuple)) else []
    cache = cache_among([*args, *kwargs.values(), *returned])
    # A call that raised has no output, and leaves the cache's earlier tokens where they were.
    if cache is not None and (output is not None or call.packed is True):
        set_mark(cache, call.packed)
