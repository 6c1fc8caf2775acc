"""covey inside Hugging Face's transformers, by name."""

__all__ = ["register"]


def register() -> None:
    """Make "covey" an `attn_implementation` of transformers 5. A second call changes nothing.

    A mask or option that covey cannot express raises NotImplementedError when the model runs.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from covey._hf_attention import attend
    from covey._hf_mask import make_mask

    AttentionInterface.register("covey", attend)
    AttentionMaskInterface.register("covey", make_mask)
