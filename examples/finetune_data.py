"""Turn plain text, or JSON Lines of chat messages, into batches for finetune.py."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100  # The label that cross_entropy leaves out.
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAPE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi!"}]}'


class Example(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    """The same tokens, with IGNORED in place of those that the model is not to learn."""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: can't read {path}: {error.strerror}. Name a text file with --text.")
    except UnicodeDecodeError as error:
        text = "\n" * error.object.count(b"\n", 0, error.start) + "\0"
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        sys.exit(
            f"error: {path}, line {line}: not UTF-8 text. Convert it, for instance with iconv."
        )
    return text


def is_chat(path: Path, text: str) -> bool:
    """JSON under any name counts, so that a model never learns its syntax by mistake."""
    named = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    return named or bool(re.match(r"""[\s\[]*\{\s*["']""", text))


def parse(line: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise ValueError(f"it begins a JSON array. Put each conversation on a line, like {SHAPE}")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"no JSON at column {error.colno} ({error.msg}). Each line must be like {SHAPE}"
        ) from None
    if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
        raise ValueError(f'it has no list of "messages". Each line must be like {SHAPE}')
    for number, message in enumerate(record["messages"], 1):
        role = message.get("role") if isinstance(message, dict) else None
        if str(role).strip().lower() not in ROLES:
            raise ValueError(f'message {number} needs a "role" from {ROLES}, not {role!r}.')
        message["role"] = str(role).strip().lower()
        if not isinstance(message.get("content"), str):
            raise ValueError(f'message {number} needs a string as its "content".')
        if message["role"] == "assistant" and not message["content"].strip():
            raise ValueError(f"message {number}, the assistant's, is empty. Fill or remove it.")
    roles = [message["role"] for message in record["messages"]]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError("it needs a message of the assistant's, and must begin with another's.")
    return record


def render(record: dict[str, Any], tokenizer: Any) -> Iterator[tuple[str, list[range]]]:
    """Yield the conversation as the template writes it, and where the assistant's answers are.

    Few templates mark those places. An answer is what its turn adds to the prompt from which the
    model would generate, which includes the token that ends the turn.
    """
    messages, options = record["messages"], {"tools": record.get("tools"), "tokenize": False}
    text, answers = "", list[range]()
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(
            messages[:turn], add_generation_prompt=True, **options
        )
        answered = tokenizer.apply_chat_template(messages[: turn + 1], **options).rstrip()
        if not answered.startswith(prompt):
            raise ValueError(
                f"the chat template doesn't write message {turn + 1} after its own prompt, so the "
                "answer can't be found. Give the tokenizer a template that does."
            )
        if not answered.startswith(text):  # Some templates rewrite earlier turns.
            yield text, answers
            answers = []
        text = answered
        answers.append(range(len(prompt), len(answered)))
    yield text, answers


def label(text: str, answers: list[range], tokenizer: Any) -> Example:
    # The template has written the special tokens already.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    learn = [
        any(start < answer.stop and end > answer.start for answer in answers)
        for start, end in encoded.offset_mapping
    ]
    tokens = torch.tensor(encoded.input_ids)
    return Example(tokens, tokens.where(torch.tensor(learn), IGNORED))


def chat_examples(
    text: str, tokenizer: Any, flags: argparse.Namespace
) -> tuple[list[Example], list[str]]:
    """Return the conversations, and notes on those that are longer than --length."""
    if not tokenizer.chat_template:
        sys.exit(f"error: {flags.model} has no chat template. Name an instruction-tuned --model.")
    examples, cut, left_out, longest = [], list[int](), list[int](), 0
    for number, line in enumerate(text.split("\n"), 1):  # splitlines also splits inside strings.
        if not line.strip():
            continue
        try:
            whole = [label(*each, tokenizer) for each in render(parse(line), tokenizer)]
        except Exception as error:  # A template is a program, and may raise anything.
            sys.exit(f"error: {flags.text}, line {number}: {error}")
        # The first token is only an input, and the last only a label.
        kept = [Example(*(row[: flags.length + 1] for row in each)) for each in whole]
        kept = [each for each in kept if (each.labels[1:] != IGNORED).any()]
        examples += kept
        if (size := max(len(each.tokens) for each in whole) - 1) > flags.length:
            (cut if kept else left_out).append(number)
            longest = max(longest, size)
    fates = {"cut short": cut, "left out, since no answer begins in time": left_out}
    return examples, [
        f"note: {len(lines):,} conversation(s) longer than --length {flags.length} {fate}, the "
        f"first on line {lines[0]}. --length {longest} would hold them all."
        for fate, lines in fates.items()
        if lines
    ]


def text_examples(text: str, tokenizer: Any, flags: argparse.Namespace) -> list[Example]:
    tokens, size = tokenizer(text, verbose=False).input_ids, flags.length + 1
    if len(tokens) < (needed := 2 * flags.batch_size * size):
        sys.exit(
            f"error: {flags.text} has {len(tokens):,} tokens, and two batches take {needed:,}. "
            "Use more text, or lower --length or --batch-size."
        )
    return [Example(passage, passage) for passage in torch.tensor(tokens).unfold(0, size, size)]


def hold_out(examples: list[Example], size: int) -> tuple[list[Example], list[Example]]:
    """Return examples to train on, and one batch from the end of the file."""
    if len(examples) < 2 * size:
        sys.exit(
            f"error: there are {len(examples)} conversation(s) to use, and two batches take "
            f"{2 * size}. Add more, or lower --batch-size."
        )
    return examples[:-size], examples[-size:]


def batch_for(step: int, examples: list[Example], size: int) -> list[Example]:
    """The batch follows from the step alone, so a checkpoint needs no position in the data."""
    epoch, index = divmod(step, len(examples) // size)
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(epoch))
    return [examples[each] for each in order[index * size : (index + 1) * size]]


def pad(batch: list[Example]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return inputs and targets. No real token attends to padding that comes after it."""
    inputs = pad_sequence([each.tokens[:-1] for each in batch], batch_first=True)
    targets = [each.labels[1:] for each in batch]
    return inputs, pad_sequence(targets, batch_first=True, padding_value=IGNORED)
