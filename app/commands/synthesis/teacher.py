"""Ask a teacher, here or at a URL, for questions and answers about passages. Its reply has to follow a schema."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ....base.errors import UserError
from ....chat.conversation import Assistant
from ....chat.structured import reply_structure
from ....dataset.records import Conversation
from ....dataset.search.passages import Passage
from ....eval.remote import CONCURRENT_REQUESTS, RemoteModel, is_url
from ....model.inference.sampling import Sampling
from ....text.messages import Message, is_valid_text
from ....text.renderer import Renderer
from ...loading import SourceSettings
from .settings import SynthesizeSettings

ATTEMPTS = 3
LOCAL_BATCH_SIZE = 16
MAX_QUESTION_CHARS = 200
MAX_ANSWER_CHARS = 80
TOKENS_PER_PAIR = 120
REMOTE_THINKING_TOKENS = 2000  # A served model may reason first, and there is no common way to turn that off.
# It has no example, because a small teacher copies that instead of reading the text.
REQUEST = """{text}

Write {count} short quiz questions about different facts in this text, in its language. \
Ask who, what, when, where or how many, and name the subject. \
Each answer is a name, a number or a few words, copied from the text. \
Reply in JSON: {{"pairs": [{{"question": ..., "answer": ...}}]}}"""

# It takes the prompts and a seed, and yields the text of each reply.
Respond = Callable[[list[list[Message]], int], Iterator[str]]


class Pair(NamedTuple):
    question: str
    answer: str


class Teacher:
    def __init__(self, settings: SynthesizeSettings) -> None:
        assert settings.teacher
        self._count = settings.questions
        self._seed = settings.seed
        is_remote = is_url(settings.teacher)
        self.batch_size = 2 * CONCURRENT_REQUESTS if is_remote else LOCAL_BATCH_SIZE
        self.last_nonsense = ""
        self._respond = (_remote if is_remote else _local)(settings.teacher, settings)

    def ask(self, passages: Sequence[Passage]) -> Iterator[tuple[Passage, list[Pair] | None]]:
        """Yield each passage with its pairs, or with None if the teacher wrote nonsense at every attempt."""
        for attempt in range(ATTEMPTS):
            texts = (REQUEST.format(count=self._count, text=passage.with_heading) for passage in passages)
            replies = self._respond([[{"role": "user", "content": text}] for text in texts], self._seed + attempt)
            failed = []
            for passage, reply in zip(passages, replies, strict=True):
                if pairs := read_pairs(reply):
                    yield passage, pairs[: self._count]
                else:
                    failed.append(passage)
                    self.last_nonsense = reply
            if not (passages := failed):
                return
        yield from ((passage, None) for passage in passages)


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


def _sampling(settings: SynthesizeSettings, extra_tokens: int = 0) -> Sampling:
    max_new_tokens = TOKENS_PER_PAIR * settings.questions + extra_tokens
    return Sampling(temperature=settings.temperature, top_p=1, max_new_tokens=max_new_tokens)


def _local(name: str, settings: SynthesizeSettings) -> Respond:
    model = SourceSettings(load_from=name, save_dir=settings.save_dir).load(settings.hardware.runtime())
    if not model.lineage.chats:
        raise UserError(f"{name} has not been tuned to chat, so it cannot be the teacher. Name an instruct model.")
    structure = reply_structure(Renderer(model.tokenizer), pairs_schema(settings.questions))

    def respond(prompts: list[list[Message]], seed: int) -> Iterator[str]:
        assistant = Assistant(model, replace(_sampling(settings), seed=seed), thinking=False, first_structure=structure)
        return (answer.text for answer in assistant.answer_all(prompts))

    return respond


def _remote(url: str, settings: SynthesizeSettings) -> Respond:
    def respond(prompts: list[list[Message]], seed: int) -> Iterator[str]:
        sampling = replace(_sampling(settings, REMOTE_THINKING_TOKENS), seed=seed)
        schema = pairs_schema(settings.questions)
        model = RemoteModel(url, settings.api_key, sampling, schema, settings.timeout, attempts=ATTEMPTS + 1)
        return (message["content"] for message, _ in model.replies([Conversation(prompt) for prompt in prompts]))

    return respond
