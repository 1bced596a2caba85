"""Fingerprint records, to find those that are the same or nearly so without keeping their text."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..text.messages import Message
from .records import Choice, Conversation, Passage, Problem, Record, messages_of

SKETCH_SIZE = 64
SKETCHED_CHARACTERS = 2000  # From the end of a prompt, since a template stands at its start.
MIN_SIMILARITY = 0.6  # The Jaccard index of two prompts' character 4-grams, from which on they are near-duplicates.
MAX_GROUP = 32  # More different prompts than this that all resemble each other are a template, and not copies.
SCRAMBLE = 0x2545F4914F6CDD1D

_PUNCTUATION = re.compile(r"""[\s.,;:!?'"\u2018\u2019\u201c\u201d\u00a1\u00bf\u3001\u3002]+""")
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"MinHash").digest(4 * SKETCH_SIZE), "<u4")[:, None] | 1


class Fingerprint(NamedTuple):
    prompt_hash: int  # Of the first user message. The rows that are made from one conversation share it.
    text_hash: int  # Of all that precedes the last reply but the system prompt, in its plain form.
    answer_hash: int = 0  # Of the last reply, or 0 for a record that has no one right answer.
    sketch: bytes = bytes(SKETCH_SIZE)  # One byte of each of the prompt's MinHash values (Broder 1997; Li 2010).


FINGERPRINT = [("prompt_hash", "q"), ("text_hash", "q"), ("answer_hash", "q"), ("sketch", f"V{SKETCH_SIZE}")]


def fingerprint(record: Record) -> Fingerprint:
    if isinstance(record, Passage):
        text_hash = hash_text(record.text)
        return Fingerprint(text_hash, text_hash)
    if isinstance(record, Choice):
        return fingerprint(Problem([{"role": "user", "content": record.prompt}], [record.choices[record.gold]]))
    messages = messages_of(record)
    answer = "\n".join(record.answers) if isinstance(record, Problem) else ""
    if isinstance(record, Conversation):
        last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        prompt, answer = messages[:last], messages[last]["content"].strip()
    else:
        prompt = record.prompt
    opening = next((message["content"] for message in messages if message["role"] == "user"), "")
    text = plain_prompt(prompt)
    opening_hash = hash_text(" ".join(opening.casefold().split()))
    return Fingerprint(opening_hash, hash_text(text), hash_text(answer) if answer else 0, _sketch(text))


def plain_prompt(prompt: Sequence[Message]) -> str:
    return plain_form(" ".join(message["content"] for message in prompt if message["role"] != "system"))


def plain_form(text: str) -> str:
    """Return the text without letter case, spacing and the punctuation of sentences. Signs such as + and - stay."""
    return _PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold()).strip()


def hash_text(text: str) -> int:
    return hash_bytes(text.encode(errors="surrogatepass"))


def hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True)


def near_duplicate_groups(prints: NDArray[np.void]) -> NDArray[np.int64]:
    """Return an id for each record, which it shares with its near-duplicates and with theirs.

    Those have the same prompt, the same first message, or a similar prompt. Where answers recur, as labels do, a
    similar prompt counts only with the same answer: otherwise what differs is what has to be learned.
    """
    order = np.lexsort((prints["answer_hash"], prints["text_hash"]))  # The groups do not depend on the order of rows.
    prints = prints[order]
    texts = prints["text_hash"]
    sketches = np.ascontiguousarray(prints["sketch"]).view(np.uint8).reshape(-1, SKETCH_SIZE)
    _, answer, counts = np.unique(prints["answer_hash"], return_inverse=True, return_counts=True)
    answer = np.where(counts[answer] > 1, answer + 1, 0)
    links = [_neighbors(texts), _neighbors(prints["prompt_hash"])]
    sketched = np.flatnonzero(sketches.any(axis=1))
    for band in sketches[sketched].view(np.uint32).T:  # Only records that agree in four values at once are compared.
        pairs = sketched[_neighbors(answer[sketched] << 32 | band)]
        links.append(pairs[:, (sketches[pairs[0]] == sketches[pairs[1]]).mean(axis=1) >= MIN_SIMILARITY])
    component = _components(len(prints), np.concatenate(links, axis=1))
    num_prompts = np.bincount(component[np.unique(texts, return_index=True)[1]], minlength=len(prints))
    first = np.where(num_prompts[component] > MAX_GROUP, texts, texts[component])
    groups = np.empty_like(first)
    groups[order] = first * SCRAMBLE  # The smallest of many hashes is small, which would favor large groups in a split.
    return groups


def _sketch(text: str) -> bytes:
    characters = np.frombuffer(text[-SKETCHED_CHARACTERS:].ljust(4).encode("utf-32-le", "surrogatepass"), "<u4")
    grams = characters[3:].copy()
    for offset in range(3):
        grams = (grams * np.uint32(0x9E3779B1)) ^ characters[offset : offset - 3]
        grams ^= grams >> 15
    minima: NDArray[np.uint32] = (grams * _MULTIPLIERS).min(axis=1)
    return (minima >> 1).astype(np.uint8).tobytes()


def _neighbors(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return pairs of indices [2, pairs] that chain together all the records with one key."""
    order = np.argsort(keys, kind="stable")
    pairs: NDArray[np.int64] = np.stack([order[:-1], order[1:]])
    return pairs[:, keys[pairs[0]] == keys[pairs[1]]]


def _components(count: int, links: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return, for each item, the first item that the links connect it with."""
    first = np.arange(count)
    while (first[links[0]] != first[links[1]]).any():
        ends = first[links]
        np.minimum.at(first, ends.max(axis=0), ends.min(axis=0))
        while (first != first[first]).any():
            first = first[first]
    return first
