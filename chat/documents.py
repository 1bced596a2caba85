"""Answer from the user's documents: search for a question's passages, and put them into its prompt.

Chat, the server, the page, evaluation and `kindling synthesize` all build that prompt with `passage_prompt`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.errors import UserError
from ..dataset.documents.search.index import DocumentIndex, Match
from ..dataset.documents.search.passages import Passage
from ..dataset.documents.search.terms import is_bare_name
from ..model.inference.context import check_length
from ..model.language_model import LanguageModel
from ..text.messages import Message, ToolSchema
from .small_talk import goes_on_about, lacks_its_subject, likeness
from .window import ContextWindow

INSTRUCTION = "Answer the question from the text above. If the answer is not there, say so."
DECLINE = "The documents do not say."
# A small model is misled by a passage that is beside the point, so by default a second one has to be a close rival.
MAX_PASSAGES = 3
RIVAL_RATIO = 0.9
TIE_RATIO = 0.97
SURE_SCORE = 0.7  # Such a passage has no rivals but its ties, and such a row answers even what looks like a follow-up.
MIN_PASSAGE_CHARS = 40
MAX_EARLIER_QUESTIONS = 20  # Only this many are searched for again, which bounds the time that a request takes.


def passage_prompt(question: str, passages: Sequence[Passage]) -> str:
    """Return the user's message that asks a question about these passages. With none, it is the question alone."""
    if not passages:
        return question
    return "\n\n".join([*(passage.with_heading for passage in passages), f"{INSTRUCTION}\nQuestion: {question}"])


class Grounded(NamedTuple):
    messages: list[Message]  # The conversation, with passages in its questions.
    passages: list[Passage]  # Those of the last question, which are the sources of its reply.
    reply: str | None = None  # A stored answer or the refusal, which is given as it is.


@dataclass(frozen=True)
class Documents:
    index: DocumentIndex
    count: int | None = None  # The number of passages for a question. None gives the best one and its close rivals.
    decline: str = DECLINE  # The reply if no passage fits. If it is empty, the model replies.

    def find(self, question: str) -> list[Passage]:
        """Return the passages for a question, or none if the best does not fit it."""
        return self._chosen(self._matches(question))

    def ground(
        self,
        messages: Sequence[Message],
        model: LanguageModel | None,
        max_new_tokens: int,
        tools: Sequence[ToolSchema] = (),
        any_text: bool = True,
    ) -> Grounded:
        """Put passages into the conversation's questions, within the context of `model` if it is known.

        An earlier question gets the passages that it had when it was the last. The prompt then begins with the same
        tokens as it did, and their KV cache can be reused. Once the context is full, the oldest lose their passages.
        Without `any_text`, the reply has to have a certain form, and so the model always writes it.
        """
        grounded = list(messages)
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            return Grounded(grounded, [])
        window = ContextWindow(model, max_new_tokens, tools) if model else None

        def put(place: int, found: list[Passage]) -> list[Passage]:
            question = messages[place]["content"]
            passages = _fitted(window, messages[: asked[0]], question, found) if window else found
            grounded[place] = {**messages[place], "content": passage_prompt(question, passages)}
            return passages

        *earlier, last = asked
        found, reply = self._consult(messages[: last + 1])
        if not any_text or last < len(messages) - 1:  # A tool's result has come since the question.
            reply = None
        if reply and found:
            return Grounded(grounded, found, reply)
        sources = put(last, found)
        for place in earlier[::-1][:MAX_EARLIER_QUESTIONS]:
            if window and not window.fits(grounded):
                break
            put(place, self._consult(messages[: place + 1])[0])
            if window and not window.fits(grounded):
                grounded[place] = messages[place]
                break
        return Grounded(grounded, sources, reply)

    def _consult(self, messages: Sequence[Message]) -> tuple[list[Passage], str | None]:
        """Return the passages for the last message, and its reply if that is not for the model to write."""
        question, refusal = messages[-1]["content"], self.decline or None
        subject = "" if len(messages) < 2 or messages[-2]["content"] == refusal else _subject(messages[:-1])
        matches = self._matches(question)
        found = self._chosen(matches)
        score = matches[0].score if found else 0
        meanings = self.index.vectors.meanings if self.index.vectors else None
        if found and is_bare_name(question, found[0].with_heading):
            meanings = None  # To an embedding model, any lone name is much like a greeting.
        if likeness(question, "social", meanings) > score:
            return [], None
        if likeness(question, "follow_up", meanings) > score:
            return [], None if subject else refusal
        is_row = bool(found and found[0].row)
        if subject and lacks_its_subject(question) and not (is_row and score >= SURE_SCORE):
            together = self.find(f"{subject} {question}")
            if together and goes_on_about(question, " ".join(each.with_heading for each in together)):
                return together, None
        if is_row:
            return found[:1], found[0].text
        return found, None if found else refusal

    def _matches(self, question: str) -> list[Match]:
        return self.index.matches(question, self.count or MAX_PASSAGES)

    def _chosen(self, matches: list[Match]) -> list[Passage]:
        if not (matches and matches[0].fits):
            return []
        best = matches[0].score
        least = best * (TIE_RATIO if best >= SURE_SCORE else RIVAL_RATIO)
        return [each.passage for each in matches if self.count or each.score >= least]


def _subject(messages: Sequence[Message]) -> str:
    """Return the last question that says what it is about, or else the last of any kind, or nothing."""
    asked = [message["content"] for message in messages if message["role"] == "user"][::-1]
    questions = [text for text in asked if not any(likeness(text, kind, None) for kind in ("social", "follow_up"))]
    return next((text for text in questions if not lacks_its_subject(text)), questions[0] if questions else "")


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
