"""Find the tokens that a model has never learned to write, and keep LoRA from having to teach them.

A base model often has chat tokens that its pretraining text lacked. Training pushes all such rows of the output matrix
the same way, so they end up nearly equal, and no hidden state can make one of them likelier than the others.
LoRA leaves that matrix as it is.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..base.errors import UserError
from ..formats.saved_model import SavedModel
from ..text.dialect import ANSWER, dialect_of
from ..text.reply_format import VISIBLE_MARKS
from ..text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# In units of the median row's length. The row of <|im_end|> is 0.015 from another in SmolLM2-135M, and 0.15 from the
# nearest in SmolLM2-135M-Instruct. The rows of common words are over 0.5 from any other.
MIN_DISTANCE = 0.03
CHUNK_ROWS = 8192


def untrained_tokens(saved: SavedModel, ids: Sequence[int]) -> list[int]:
    """Return those of `ids` whose output row nearly equals another row, or the mean, which a new row often gets."""
    head = saved.weights[saved.config.structure.head_name]
    rows = head[list(ids)].float()
    chunks = head.split(CHUNK_ROWS)
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0, keepdim=True) / len(head)
    distances = torch.cat([torch.cdist(rows, others.float()) for others in (*chunks, mean)], dim=1)
    distances[range(len(ids)), ids] = torch.inf
    median_length = torch.cat([chunk.float().norm(dim=1) for chunk in chunks]).median()
    is_untrained = distances.amin(1) < MIN_DISTANCE * median_length
    return [token for token, untrained in zip(ids, is_untrained.tolist(), strict=True) if untrained]


def with_trained_end_token(saved: SavedModel) -> Tokenizer:
    """Return the model's tokenizer, changed if need be so that a reply ends with a token that the model can write."""
    tokenizer = saved.tokenizer
    end = _end_of_reply(tokenizer)
    candidates = list(dict.fromkeys([tokenizer.end_of_text, *tokenizer.stop_ids]))
    untrained = [tokenizer.tokens[token] for token in untrained_tokens(saved, candidates)]
    if end not in untrained:
        return tokenizer

    problem = f"The model has never learned to write {end}, and LoRA cannot teach it a new token"
    for known in (tokenizer.tokens[token] for token in candidates):
        template = tokenizer.template and tokenizer.template.replace(end, known)
        changed = replace(tokenizer, template=template, roles=tokenizer.roles | {"eos_token": known})
        if known not in untrained and _end_of_reply(changed) == known:
            log.warning(f"{problem}, so turns end with {known} instead.")
            return changed
    raise UserError(f"{problem}, so its replies would not stop. Fine-tune all of its weights with `kindling sft`.")


def warn_of_untrained_marks(saved: SavedModel, tokenizer: Tokenizer, features: Mapping[str, int]) -> None:
    """Warn if data with these features needs a mark of tool calls or reasoning that is an untrained token."""
    form = dialect_of(tokenizer).reply_format
    pairs = {"tools": (form.calls.start, form.calls.end), "reasoning": (form.reasoning.start, form.reasoning.end)}
    marks = [mark for name, pair in pairs.items() if features.get(name) for mark in pair]
    added = {token["content"]: token["id"] for token in saved.tokenizer.definition["added_tokens"]}
    ids = [index for token, index in added.items() if token in VISIBLE_MARKS and any(token in mark for mark in marks)]
    if untrained := ids and untrained_tokens(saved, ids):
        names = ", ".join(saved.tokenizer.tokens[token] for token in untrained)
        log.warning(
            f"The model has never learned to write {names}, which this data needs, and LoRA cannot teach it a new "
            "token. Start from the model's instruct version, or fine-tune all of its weights with `kindling sft`."
        )


def _end_of_reply(tokenizer: Tokenizer) -> str:
    """Return the token that ends a trained reply. Kindling's template, which a model may be given, uses the EOS."""
    if tokenizer.template and (dialect := dialect_of(tokenizer)).supports_replies:
        return str(dialect.stop_pattern.findall(dialect.reply_body(ANSWER))[-1])
    return tokenizer.roles["eos_token"]
