"""Answer from the user's documents: search for a question's passages, and put them into its prompt.

Chat, the server, the page, evaluation and `kindling synthesize` all build that prompt with `passage_prompt`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.errors import UserError
from ..dataset.documents.index import DocumentIndex
from ..dataset.documents.passages import Passage
from ..dataset.documents.terms import key_words
from ..model.inference.context import check_length
from ..model.language_model import LanguageModel
from ..text.messages import Message, ToolSchema
from ..text.renderer import Renderer

INSTRUCTION = "Answer the question from the text above. If the answer is not there, say so."
# A small model is misled by a passage that is beside the point, so by default a second one has to be a close rival.
MAX_PASSAGES = 3
MIN_SCORE_RATIO = 0.9
MIN_PASSAGE_CHARS = 40
MAX_EARLIER_QUESTIONS = 20  # Only this many are searched for again, which bounds the time that a request takes.
PRONOUNS = frozenset("he she it they him her them his its their".split())
MAX_FOLLOW_UP_WORDS = 3


def cite(passages: Sequence[Passage]) -> list[str]:
    """Return where the passages come from, without repeats."""
    return list(dict.fromkeys(passage.source for passage in passages))


def passage_prompt(question: str, passages: Sequence[Passage]) -> str:
    """Return the user's message that asks a question about these passages. With none, it is the question alone."""
    if not passages:
        return question
    return "\n\n".join([*(passage.with_heading for passage in passages), f"{INSTRUCTION}\nQuestion: {question}"])


class Grounded(NamedTuple):
    messages: list[Message]  # The conversation, with passages in its questions.
    passages: list[Passage]  # Those of the last question, which are the sources of its reply.


@dataclass(frozen=True)
class Documents:
    index: DocumentIndex
    count: int | None = None  # The number of passages for a question. None gives the best one and its close rivals.

    def find(self, question: str) -> list[Passage]:
        if self.count:
            return self.index.search(question, self.count)
        return self.index.search(question, MAX_PASSAGES, MIN_SCORE_RATIO)

    def ground(
        self,
        messages: Sequence[Message],
        model: LanguageModel | None,
        max_new_tokens: int,
        tools: Sequence[ToolSchema] = (),
    ) -> Grounded:
        """Put passages into the conversation's questions, within the context of `model` if it is known.

        An earlier question gets the passages that it had when it was the last. The prompt then begins with the same
        tokens as it did, and their KV cache can be reused. Once the context is full, the oldest lose their passages.
        """
        grounded = list(messages)
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            return Grounded(grounded, [])
        room = _Room(model, max_new_tokens, messages[: asked[0]], tools) if model else None

        def ask(turn: int) -> list[Passage]:
            question = messages[asked[turn]]["content"]
            found = self.find(_query(question, messages[asked[turn - 1]]["content"] if turn else ""))
            passages = room.fit(question, found) if room else found
            grounded[asked[turn]] = {**messages[asked[turn]], "content": passage_prompt(question, passages)}
            return passages

        *earlier, last = range(len(asked))
        sources = ask(last)
        for turn in earlier[::-1][:MAX_EARLIER_QUESTIONS]:
            if room and room.is_full(grounded):
                break
            ask(turn)
            if room and room.is_full(grounded):
                grounded[asked[turn]] = messages[asked[turn]]
                break
        return Grounded(grounded, sources)


def _query(question: str, previous_question: str) -> str:
    """Return what to search for. A follow-up such as "When did he die?" takes its subject from the question before."""
    words = key_words(question[:1000])
    is_follow_up = len(words) <= MAX_FOLLOW_UP_WORDS and not PRONOUNS.isdisjoint(words)
    return f"{previous_question} {question}" if is_follow_up else question


class _Room:
    """Measures prompts against a model's context, less the part that is kept for the reply."""

    def __init__(
        self, model: LanguageModel, max_new_tokens: int, opening: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> None:
        self._model = model
        self._renderer = Renderer(model.tokenizer)
        self._max_new_tokens = max_new_tokens
        self._opening = opening  # The system prompt, if there is one.
        self._tools = tools

    def is_full(self, messages: Sequence[Message]) -> bool:
        """Return whether a conversation is longer than those that the model was trained on."""
        return self._exceeds(messages, self._model.lineage.length or self._model.context)

    def fit(self, question: str, passages: list[Passage]) -> list[Passage]:
        """Return as many of the passages as fit beside the question. The best one is cut short if it has to be."""
        check_length(self._model, question)
        while passages:
            asked: Message = {"role": "user", "content": passage_prompt(question, passages)}
            if not self._exceeds([*self._opening, asked], self._model.context):
                break
            best = passages[0]
            if len(passages) > 1:
                passages = passages[:-1]
            elif len(best.text) > MIN_PASSAGE_CHARS:
                passages = [best._replace(text=best.text[: len(best.text) * 9 // 10])]
            else:
                raise UserError(
                    f"The question leaves no room for a passage in the model's context of {self._model.context:,} "
                    "tokens. Shorten it, or the system prompt."
                )
        return passages

    def _exceeds(self, messages: Sequence[Message], limit: int) -> bool:
        return self._renderer.prompt_length(messages, self._tools) > limit - min(self._max_new_tokens, limit // 4)
