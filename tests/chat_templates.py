"""The chat templates that trl ships, each with a small tokenizer whose control tokens are the template's marks."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kindling.text.tokenizer import Tokenizer
from support import tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARK = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>")
# What the families' own tokenizer_config.json and generation_config.json give as end tokens, beyond the usual ones.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</s>", "</assistant>"],
    "muse": ["<|eot|>"],
    "smolvlm": ["<end_of_utterance>"],
}
# These are in the vocabulary, although the templates do not write them.
UNWRITTEN = {"lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"], "phi4_mini": ["<|tool_call|>", "<|/tool_call|>"]}
ROLE_MARKS = {"phi": ["<|system|>", "<|user|>", "<|assistant|>"]}


def _for(table, name):
    return next((tokens for family, tokens in table.items() if name.startswith(family)), [])


@cache
def with_template(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    ends = _for(ENDS, name) or ["</s>"]
    marks = ["<s>", *ends, *_for(UNWRITTEN, name), *_for(ROLE_MARKS, name), *MARK.findall(source)]
    return with_marks(source, marks, ends)


def with_marks(template, marks, ends=("</s>",)):
    """The tests' tokenizer with more control tokens. It begins every text with <s>."""
    definition = tokenizer().definition
    added = list(definition["added_tokens"])
    new = [mark for mark in dict.fromkeys(["<s>", *ends, *marks]) if mark not in tokenizer().control]
    added += [added[0] | {"id": len(tokenizer()) + index, "content": mark} for index, mark in enumerate(new)]
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text]}
    bos |= {"pair": [text], "special_tokens": {"<s>": {"id": "<s>", "ids": [len(tokenizer())], "tokens": ["<s>"]}}}
    roles = {"bos_token": "<s>", "eos_token": ends[0]}
    return Tokenizer(definition | {"added_tokens": added, "post_processor": bos}, roles, template, None, tuple(ends))
