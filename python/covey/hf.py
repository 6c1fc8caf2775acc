"""covey inside Hugging Face's transformers, by name."""

__all__ = ["register"]


def register() -> None:
    """Make "covey" an `attn_implementation` and an `experts_implementation` of transformers 5.

    A second call changes nothing. A mask, an option or weights that covey cannot take raise
    NotImplementedError when the model runs.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    from covey._hf_attention import attend
    from covey._hf_experts import run_experts
    from covey._hf_mask import make_mask

    AttentionInterface.register("covey", attend)
    AttentionMaskInterface.register("covey", make_mask)
    ExpertsInterface.register("covey", run_experts)
