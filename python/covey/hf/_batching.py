"""Lets transformers' continuous batching take "covey", which its lists of names lack."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from transformers.generation import continuous_batching
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from covey.hf._paged import attend_in_step, has_own_form, is_a_step, store_and_mark

# transformers 5.17 gives a model this name while it batches.
PAGED_NAME = "paged|covey"


@functools.cache
def batch_on_coveys_pages() -> None:
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_covey)
    _wrap(ContinuousBatchingManager, "__init__", _capture_only_what_can_be)
    _wrap(PagedAttentionCache, "update", _update)
    replacements: dict[str, Callable[..., Any]] = {
        "is_flash_attention_requested": _needs_no_mask,
        "ensure_decode_fast_path_is_available": _keep_the_block_table,
        "ensure_block_table_is_available": _keep_the_block_table,
        "group_layers_by_attn_type": _group_without_rings,
    }
    prefix = continuous_batching.__name__ + "."
    for module in [x for name, x in sys.modules.items() if name.startswith(prefix)]:
        for name in replacements.keys() & vars(module).keys():
            _wrap(module, name, replacements[name])


def attend_while_batching(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """Under PAGED_NAME transformers makes no masks, so any other call would lose its own."""
    if not is_a_step(options):
        raise NotImplementedError(
            "this model is set up for continuous batching, and cannot also be called directly; "
            'stop its manager, or call model.set_attn_implementation("covey")'
        )
    return attend_in_step(module, query, key, value, attention_mask, scaling, options), None


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """The replacement gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _chooses_covey(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in ("covey", PAGED_NAME)


def _keep_covey(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would switch to FlashAttention, or refuse the name."""
    if not _chooses_covey(model.config):
        original(manager, model, *args, **kwargs)
    elif "paged|sdpa" in ALL_ATTENTION_FUNCTIONS:
        model.set_attn_implementation(PAGED_NAME)
        manager._original_attn_impl = "covey"


def _needs_no_mask(original: Any, config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """What does not gets CUDA graphs by default, and no memory is set aside for masks."""
    return _chooses_covey(config) or bool(original(config, *args, **kwargs))


def _may_read_on_the_host(config: Any) -> bool:
    """transformers' own experts may, and so does a RoPE that follows the length."""
    text = config.get_text_config()
    has_experts = any("expert" in name and size for name, size in text.to_dict().items())
    rope = str(getattr(text, "rope_parameters", None))
    is_ours = text._experts_implementation == "covey"
    return (has_experts and not is_ours) or "dynamic" in rope or "longrope" in rope


def _capture_only_what_can_be(
    original: Any,
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A failed capture would leave the GPU unusable for the rest of the process."""
    batching = continuous_batching_config
    is_ours = _chooses_covey(model.config) and batching.use_cuda_graph is None
    if is_ours and (model.device.type != "cuda" or _may_read_on_the_host(model.config)):
        batching = dataclasses.replace(batching, use_cuda_graph=False)
    original(manager, model, generation_config, batching, *args, **kwargs)


def _keep_the_block_table(original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if not _chooses_covey(config):
        original(config, *args, **kwargs)


def _group_without_rings(original: Any, config: Any) -> Any:
    """A sliding layer's ring of slots would have to be copied, since new keys replace some that
    their queries still see. So it gets a full layer's pages, and the kernels apply its window."""
    if not _chooses_covey(config):
        return original(config)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    kinds = ["full_attention" if kind == "sliding_attention" else kind for kind in kinds]
    return original(SimpleNamespace(layer_types=kinds))


def _update(
    original: Any,
    cache: Any,
    key_states: Any,
    value_states: Any,
    layer_idx: int,
    *rest: Any,
    **named: Any,
) -> Any:
    """Where the layer calls this itself, it would get a copy of all its keys and values."""
    if not _chooses_covey(cache.config) or has_own_form(cache, layer_idx):
        return original(cache, key_states, value_states, layer_idx, *rest, **named)
    (options,) = *rest, *named.values()
    return store_and_mark(cache, layer_idx, key_states, value_states, options)
