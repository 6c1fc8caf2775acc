"""Models in which separate attention is not enough to separate a packed row's sequences."""

from typing import Any

from covey._hf_call import Call
from covey._hf_names import HARMLESS

LAYER_LISTS = ("layer_types", "layers_block_type")
MIXING_LAYERS = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")


def why_inseparable(config: Any, call: Call | None, has_seq_idx: bool) -> str | None:
    for name in LAYER_LISTS:
        for kind in getattr(config, name, None) or ():
            # Only some kernels read seq_idx. transformers' own code drops it without a word.
            if kind in MIXING_LAYERS and not (has_seq_idx and kind in HARMLESS):
                return (
                    f"this model's {kind} layers would mix a packed row's sequences; give each "
                    "sequence a row of its own, or, if those layers run kernels that separate "
                    f'them, pass seq_idx and call covey.hf.register(harmless=["{kind}"])'
                )
    if call is not None and not call.takes_positions:
        return (
            "this model takes no position_ids, so a packed row's sequences cannot each start at "
            "position 0; give each sequence a row of its own"
        )
    return None
