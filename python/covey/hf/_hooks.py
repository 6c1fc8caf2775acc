"""Forward hooks that show covey the positions and the cache of each model that uses it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from covey.hf._calls import RUNNING, Call, cache_among, mark_of, set_mark
from covey.hf._mask import Mask
from covey.hf._packed import PackedWeights
from covey.hf._quantizer import StoredConfig
from covey.hf._usage import mask_form_of, warn_if_unused

HANDLES = "_covey_hooks"  # Kept on the model, so that a copy has handles to its own hooks.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@functools.cache
def watch_models_that_choose_covey() -> None:
    """transformers tells an implementation nothing when a model chooses it."""
    _after(PreTrainedModel, "get_correct_attn_implementation", _add_to_tables_of_classes)
    _after(PreTrainedModel, "post_init", _on_built)
    _after(PreTrainedModel, "set_attn_implementation", _on_attention_chosen)
    _after(PreTrainedModel, "set_experts_implementation", _on_experts_chosen)
    _after(HfQuantizer, "postprocess_model", _on_quantised)


def _after(owner: type, name: str, then: Callable[[Any, list[Any]], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        then(self, [*args, *kwargs.values()])
        return result

    setattr(owner, name, wrapper)


def _add_to_tables_of_classes(model: PreTrainedModel, arguments: list[Any]) -> None:
    """Older models look up a class of attention layer by the implementation's name."""
    if "covey" not in arguments:
        return
    for kind in type(model).__mro__:
        for name, table in getattr(sys.modules.get(kind.__module__), "__dict__", {}).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault("covey", table.get("sdpa", table["eager"]))


def _on_built(model: PreTrainedModel, _: list[Any]) -> None:
    _update_all_hooks(model)
    if not _is_part_of_a_model_being_built(model):
        warn_if_unused(model, "attn")
        # Even a model with no experts will run its packed layers through covey.
        if not isinstance(getattr(model.config, "quantization_config", None), StoredConfig):
            warn_if_unused(model, "experts")


def _on_attention_chosen(model: PreTrainedModel, _: list[Any]) -> None:
    _update_all_hooks(model)
    warn_if_unused(model, "attn")


def _on_experts_chosen(model: PreTrainedModel, arguments: list[Any]) -> None:
    """A model with no experts takes any name here, and does not record it."""
    _keep_covey_for_packed_experts(model)
    warn_if_unused(model, "experts", asked="covey" in arguments)


def _keep_covey_for_packed_experts(model: PreTrainedModel) -> None:
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "has_gate")]
    strays = [
        module.config
        for module in modules
        if any(isinstance(child, PackedWeights) for child in module.children())
        and module.config._experts_implementation != "covey"
    ]
    for config in strays:
        config._experts_implementation_internal = "covey"
    if strays:
        raise NotImplementedError(
            "only covey can run these packed experts; load the checkpoint again for another "
            "experts_implementation"
        )


def _on_quantised(quantizer: HfQuantizer, arguments: list[Any]) -> None:
    """A quantiser may have put modules of its own in the experts' place."""
    if not isinstance(quantizer.quantization_config, StoredConfig):
        warn_if_unused(arguments[0], "experts")


def _is_part_of_a_model_being_built(model: PreTrainedModel) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            builder = frame.f_locals.get("self")
            if isinstance(builder, PreTrainedModel) and builder is not model:
                return True
        frame = frame.f_back
    return False


def _update_all_hooks(model: PreTrainedModel) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _update_hooks(module)


def _update_hooks(model: PreTrainedModel) -> None:
    if model.config._attn_implementation != "covey":
        for handle in vars(model).pop(HANDLES, ()):
            handle.remove()
    elif HANDLES not in vars(model):
        names = tuple(inspect.signature(type(model).forward).parameters)[1:]
        begin = functools.partial(_begin, names, mask_form_of(model))
        vars(model)[HANDLES] = (
            model.register_forward_pre_hook(begin, with_kwargs=True),
            model.register_forward_hook(_end, with_kwargs=True, always_call=True),
        )


def _begin(
    names: tuple[str, ...],
    mask_form: str | None,
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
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
        offsets=(given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")),
        has_token_types=any(given.get(name) is not None for name in TOKEN_TYPES),
        takes_positions="position_ids" in names,
        mask_form=mask_form,
        may_cache=(cache is not None or use_cache) and not checkpoints,
        packed_before=mark_of(cache),
        patterns=[],
    )
    # generate() and some outer models make the masks beforehand.
    masks = given.get("attention_mask")
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Mask):
            mask.pattern.join(call)


def _end(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    call = RUNNING.call
    if call is None:  # An earlier hook has raised.
        return
    RUNNING.call = call.outer
    call.patterns = []  # They refer to the call, and a cycle would keep their tensors.
    if call.packed is None:
        return
    results = output.values() if isinstance(output, dict) else output
    returned = list(results) if isinstance(output, (dict, tuple)) else []
    cache = cache_among([*args, *kwargs.values(), *returned])
    # A call that raised has no output, and leaves the cache's earlier tokens where they were.
    if cache is not None and (output is not None or call.packed is True):
        set_mark(cache, call.packed)
