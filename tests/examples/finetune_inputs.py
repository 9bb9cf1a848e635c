"""A tiny chat model with random weights, and conversations for it."""

import json

import torch

# Like SmolLM2's, it has a default system message and doesn't mark what the assistant says.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<s>system\nBe kind.</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def make_tokenizer(template=TEMPLATE):
    """A token for each byte. Like Llama's, it puts a token of its own before a text."""
    import tokenizers
    import transformers

    symbols = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(symbols)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder):
    import transformers

    make_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=258,
        num_hidden_layers=1,
        tie_word_embeddings=True,
        initializer_range=0.2,
        **sizes,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def line(*contents, roles=("user", "assistant")):
    turns = [{"role": roles[n % len(roles)], "content": text} for n, text in enumerate(contents)]
    return json.dumps({"messages": turns}, ensure_ascii=False)


def conversations(count=12):
    """Answers of very unequal lengths, so that a mean of the ranks' means is far off."""
    return "".join(
        line(f"Count {n}", "é" + "ab" * (n * n % 17), *["More", "No"] * (n % 2)) + "\n"
        for n in range(count)
    )
