"""The shapes of Meta's Llama 3.1 models. Their configs on Hugging Face need a login."""

_SHARED = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072}
_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
LLAMAS = {
    name: _SHARED | {"num_key_value_heads": 8} | dict(zip(_NAMES, sizes, strict=True))
    for name, sizes in {
        "8B": (4096, 32, 32, 14_336),
        "70B": (8192, 80, 64, 28_672),
        "405B": (16_384, 126, 128, 53_248),
    }.items()
}
LLAMAS["7.5B"] = LLAMAS["8B"] | {"vocab_size": 63_488}  # No such model: only its size matters.
