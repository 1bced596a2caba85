"""Let a table answer in a model's place, so that a tuned model is compared with a search of its own rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..chat.documents import Documents
from ..chat.json_schema import Schema
from ..dataset.documents.search.meanings import Meanings, dot_products
from ..dataset.records import Conversation
from ..model.inference.sampling import Sampling
from .client import Client, Response
from .significance import Outcome
from .trivial import nearest_texts


@dataclass
class FaqSearch(Client):
    """It answers as --documents does. Where that would leave the reply to a model, it says nothing."""

    documents: Documents

    def respond(
        self, chats: Sequence[Conversation], sampling: Sampling, schema: Schema | None = None
    ) -> Iterator[Response]:
        for chat in chats:
            reply = self.documents.ground(chat.messages, None, sampling.max_new_tokens).reply
            yield Response({"role": "assistant", "content": reply or ""}, is_cut_off=False)


@dataclass
class NearestRow(Client):
    """It gives the answer of the row that is nearest in meaning, or with no embedding model in words."""

    rows: Sequence[Conversation]
    meanings: Meanings | None

    def respond(
        self, chats: Sequence[Conversation], sampling: Sampling, schema: Schema | None = None
    ) -> Iterator[Response]:
        known, asked = ([row.question for row in rows] for rows in (self.rows, chats))
        if self.meanings:
            vectors = self.meanings.of_questions(*known)
            nearest = [int(dot_products(vectors, vector).argmax()) for vector in self.meanings.of_questions(*asked)]
        else:
            nearest = nearest_texts(known, asked)
        return (Response(self.rows[index].messages[-1], is_cut_off=False) for index in nearest)


def which_to_use(outcome: Outcome, model: str, search: Client, table: str) -> str:
    """Advise a user whose model had this outcome against a search."""
    if outcome == "improved":
        return f"Use {model}."
    if not isinstance(search, FaqSearch):
        return "More rows of your own, or a larger --teacher, would help the model most."
    how = f"which needs no training and follows your edits at once (--documents {table})"
    if outcome == "worse":
        return f"Use the search, {how}."
    return f"Use {model} if you need one file for llama.cpp or Ollama, and otherwise the search, {how}."
