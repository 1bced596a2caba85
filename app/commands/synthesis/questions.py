"""Ask a teacher for questions and answers about passages. Its reply has to follow a schema."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....dataset.documents.search.passages import Passage
from ....dataset.records import Conversation
from ....eval.client import Client
from ....model.inference.sampling import Sampling
from ....text.messages import is_valid_text

ATTEMPTS = 3
MAX_QUESTION_CHARS = 200
MAX_ANSWER_CHARS = 80
TOKENS_PER_PAIR = 120
# It has no example, because a small teacher copies that instead of reading the text.
REQUEST = """{text}

Write {count} short quiz questions about different facts in this text, in its language. \
Ask who, what, when, where or how many, and name the subject. \
Each answer is a name, a number or a few words, copied from the text. \
Reply in JSON: {{"pairs": [{{"question": ..., "answer": ...}}]}}"""


class Pair(NamedTuple):
    question: str
    answer: str


def ask_about(
    teacher: Client, passages: Sequence[Passage], count: int, temperature: float, seed: int
) -> Iterator[tuple[Passage, list[Pair], str]]:
    """Yield each passage with its pairs and the teacher's last reply. It has no pairs if every reply was nonsense."""
    for attempt in range(ATTEMPTS):
        texts = (REQUEST.format(count=count, text=passage.with_heading) for passage in passages)
        chats = [Conversation([{"role": "user", "content": text}]) for text in texts]
        sampling = Sampling(
            temperature=temperature, top_p=1, max_new_tokens=TOKENS_PER_PAIR * count, seed=seed + attempt
        )
        failed = []
        for passage, (message, _) in zip(passages, teacher.respond(chats, sampling, pairs_schema(count)), strict=True):
            if (pairs := read_pairs(message["content"])) or attempt == ATTEMPTS - 1:
                yield passage, pairs[:count], message["content"]
            else:
                failed.append(passage)
        if not (passages := failed):
            return


def pairs_schema(count: int) -> dict[str, Any]:
    def only(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    pair = only(
        question={"type": "string", "maxLength": MAX_QUESTION_CHARS},
        answer={"type": "string", "maxLength": MAX_ANSWER_CHARS},
    )
    return only(pairs={"type": "array", "items": pair, "minItems": count, "maxItems": count})


def read_pairs(reply: str) -> list[Pair]:
    """Return a reply's pairs, or none if it is nonsense. A server that ignores the schema may put text around them."""
    try:
        written = json.loads(reply[reply.index("{") : reply.rindex("}") + 1], parse_int=str, parse_float=str)
        pairs = [Pair(*(" ".join(pair[field].split()) for field in Pair._fields)) for pair in written["pairs"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return [pair for pair in pairs if all(pair) and all(map(is_valid_text, pair))]
