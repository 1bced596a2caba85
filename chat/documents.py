"""Answer from the user's documents: search for a question's passages, and put them into its prompt.

Chat, the server, the page, evaluation and `kindling synthesize` all build that prompt with `passage_prompt`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.errors import UserError
from ..dataset.documents.search.index import DocumentIndex
from ..dataset.documents.search.passages import Passage
from ..dataset.documents.search.terms import key_words
from ..model.inference.context import check_length
from ..model.language_model import LanguageModel
from ..text.messages import Message, ToolSchema
from .window import ContextWindow

INSTRUCTION = "Answer the question from the text above. If the answer is not there, say so."
# A small model is misled by a passage that is beside the point, so by default a second one has to be a close rival.
MAX_PASSAGES = 3
MIN_SCORE_RATIO = 0.9
MIN_PASSAGE_CHARS = 40
MAX_EARLIER_QUESTIONS = 20  # Only this many are searched for again, which bounds the time that a request takes.
PRONOUNS = frozenset("he she it they him her them his its their".split())
MAX_FOLLOW_UP_WORDS = 3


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
        window = ContextWindow(model, max_new_tokens, tools) if model else None

        def ask(turn: int) -> list[Passage]:
            question = messages[asked[turn]]["content"]
            found = self.find(_query(question, messages[asked[turn - 1]]["content"] if turn else ""))
            passages = _fitted(window, messages[: asked[0]], question, found) if window else found
            grounded[asked[turn]] = {**messages[asked[turn]], "content": passage_prompt(question, passages)}
            return passages

        *earlier, last = range(len(asked))
        sources = ask(last)
        for turn in earlier[::-1][:MAX_EARLIER_QUESTIONS]:
            if window and not window.fits(grounded):
                break
            ask(turn)
            if window and not window.fits(grounded):
                grounded[asked[turn]] = messages[asked[turn]]
                break
        return Grounded(grounded, sources)


def _query(question: str, previous_question: str) -> str:
    """Return what to search for. A follow-up such as "When did he die?" takes its subject from the question before."""
    words = key_words(question[:1000])
    is_follow_up = len(words) <= MAX_FOLLOW_UP_WORDS and not PRONOUNS.isdisjoint(words)
    return f"{previous_question} {question}" if is_follow_up else question


def _fitted(window: ContextWindow, opening: Sequence[Message], question: str, passages: list[Passage]) -> list[Passage]:
    """Return the passages that fit beside the system prompt and the question. The best is cut short if it has to be."""
    context = window.model.context
    check_length(window.model, question)
    while passages:
        if window.fits([*opening, {"role": "user", "content": passage_prompt(question, passages)}], context):
            break
        best = passages[0]
        if len(passages) > 1:
            passages = passages[:-1]
        elif len(best.text) > MIN_PASSAGE_CHARS:
            passages = [best._replace(text=best.text[: len(best.text) * 9 // 10])]
        else:
            raise UserError(
                f"The question leaves no room for a passage in the model's context of {context:,} tokens. "
                "Shorten it, or the system prompt."
            )
    return passages
