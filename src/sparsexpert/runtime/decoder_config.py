"""What the `Decoder` needs of a model's config, as transformers has resolved it."""

from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from sparsexpert.models.families import family_of

#: A block's, in the order in which the kernel takes them.
MATRICES = *(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))
#: The frequencies of these do not change with the length of the sequence.
_STATIC_ROPE = "default", "linear", "llama3", "yarn"


class BlockConfig(BaseModel):
    """What may differ between blocks."""

    rotates: bool
    #: Of a sliding window: the tokens that a query sees, its own included.
    window: PositiveInt | None


class DecoderConfig(BaseModel):
    """The constants of a Llama-like model."""

    heads: PositiveInt
    key_heads: PositiveInt
    #: RoPE's, one for each pair of a head's channels, and the factor on its cosines and sines.
    frequencies: list[float] = Field(min_length=1)
    rope_scale: float
    #: The factor on attention's scores, and what RMSNorm adds to the mean square.
    scale: float
    epsilon: float
    has_head_norms: bool
    blocks: list[BlockConfig] = Field(min_length=1)

    @property
    def head_size(self) -> int:
        """The channels of a head."""
        return 2 * len(self.frequencies)


def decoder_config(model: Any) -> DecoderConfig | None:
    """Return the constants of a transformers model, or None if the `Decoder` does not compute what it does."""
    config = model.config
    if not (
        family_of(config).fuses
        and config.get_text_config() is config
        and config.hidden_act == "silu"
        and config.num_attention_heads % config.num_key_value_heads == 0
        and config.rope_parameters.get("rope_type") in _STATIC_ROPE
    ):
        return None
    rotary = type(model.model.rotary_emb)(config)  # the model's own may be on the meta device
    attention = [layer.self_attn for layer in model.model.layers]
    window = config.sliding_window if config.model_type == "mistral" else None
    found = DecoderConfig(
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        frequencies=rotary.inv_freq.tolist(),
        rope_scale=rotary.attention_scaling,
        scale=attention[0].scaling,
        epsilon=config.rms_norm_eps,
        has_head_norms=hasattr(attention[0], "q_norm"),
        blocks=[
            BlockConfig(rotates=getattr(module, "use_rope", True), window=getattr(module, "sliding_window", window))
            for module in attention
        ],
    )
    return found if found.head_size == attention[0].head_dim else None
