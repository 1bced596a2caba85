"""Make examples of a job that a system prompt describes. The teacher answers the user's texts, or inputs of its own."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from random import Random
from statistics import fmean

from ....base.errors import UserError
from ....dataset.fingerprints import plain_form
from ....dataset.records import Conversation
from ....eval.match import answer_kind
from ....model.inference.sampling import Sampling
from ....text.messages import Message, is_valid_text
from .output import Output
from .seeds import Seeds, is_held_out, short_hash
from .settings import SynthesizeSettings
from .teacher import LIST_LENGTH, REQUESTS, Teacher, in_batches, timed

MAX_SHOWN = 5  # The user's examples that the teacher sees before each input.
LISTS_AT_ONCE = 16
TEXTS_AT_ONCE = 64
REPLY_TOKENS = 256
TOKENS_NEEDED = 20_000


class ExampleWriter:
    def __init__(self, settings: SynthesizeSettings, seeds: Seeds, output: Output) -> None:
        settings.refuse("rewordings", "decline", "embedding_model", *["examples"] * bool(seeds.unlabeled))
        self.settings, self.seeds, self.output = settings, seeds, output
        given = [label.strip() for label in (settings.labels or "").split(",") if label.strip()]
        self.labels = sorted({*given, *seeds.answers.values()}) if seeds.are_labels else []
        if seeds.are_labels and len(self.labels) < 2:
            raise UserError("There have to be two labels or more. Name them, as in --labels spam,ham.")
        if not (seeds.system or self.labels):
            raise UserError("Describe the job with --system, so that the teacher knows what to write.")
        choices = f"The labels are: {', '.join(self.labels)}." if self.labels else ""
        self.job = f"{seeds.system or ''} {choices}".strip()
        one_of_each = {answer: text for text, answer in seeds.answers.items()}  # They come before a second of any.
        shown = list(dict.fromkeys([*one_of_each.values(), *seeds.answers]))[:MAX_SHOWN]
        self.shown = [(text, seeds.answers[text]) for text in shown]
        self.source_hash = short_hash(self.job, repr(self.shown))
        self.teacher = Teacher(settings, TOKENS_NEEDED)

    def run(self) -> None:
        seeds, output, minutes = self.seeds, self.output, self.settings.minutes
        texts = {f"{self.source_hash} {short_hash(text)}": text for text in seeds.unlabeled}
        numbers = range(0 if texts else -(-self.settings.examples // LIST_LENGTH))
        lists = {f"{self.source_hash} {number}": number for number in numbers}
        wanted = set(seeds.unlabeled)

        def is_current(text: str, source_hash: object) -> bool:
            return source_hash == self.source_hash and text not in seeds.answers and (text in wanted or not wanted)

        seeds.follow(output, lambda row: row if is_current(seeds.pair(row)[0], row.get("source_hash")) else None)
        output.forget(
            [key for key in output.done if not key.startswith(self.source_hash) or (texts and key not in texts)]
        )
        waiting = sorted((texts.keys() | lists.keys()) - output.done.keys(), key=short_hash)
        size, unit = (TEXTS_AT_ONCE, "text") if texts else (LISTS_AT_ONCE, "list")
        seen = {plain_form(seeds.pair(row)[0]) for rows in output.rows for row in rows}
        for keys in timed(in_batches(waiting, size), unit, minutes, output):
            inputs = [texts[key] for key in keys] if texts else self._inputs([lists[key] for key in keys])
            new = [text for form, text in {plain_form(text): text for text in inputs}.items() if form not in seen]
            seen.update(map(plain_form, new))
            answered = self._answers(new)
            self.teacher.require_usable(len(answered), len(new))
            marks = {"teacher": self.teacher.name, "source_hash": self.source_hash}
            rows = [seeds.row(text, answer, is_held_out(text), **marks) for text, answer in answered.items()]
            dropped = Counter({"repeated": len(inputs) - len(new), "with no usable answer": len(new) - len(answered)})
            output.add(keys, dropped, *seeds.sort(rows))

    def _inputs(self, numbers: Sequence[int]) -> list[str]:
        """Each list starts from another input, the user's or an earlier one, so that the lists differ."""
        own = list(self.seeds.answers)
        written = [self.seeds.pair(row)[0] for row in self.output.rows[0]]
        likes = [Random(number).choice((own if number % 2 else written) or written or [""]) for number in numbers]
        items = [f"Job: {self.job}" + (like and f"\nLike: {' '.join(like.split())}") for like in likes]
        lists = self.teacher.lists(REQUESTS["inputs"], items, numbers[0], round(fmean(map(len, own or [" " * 100]))))
        inputs = [text for lines in lists for text in lines if plain_form(text)]
        self.teacher.require_usable(len(inputs), LIST_LENGTH * len(numbers))
        return inputs

    def _answers(self, texts: list[str]) -> dict[str, str]:
        """Return the teacher's answers. They are labels, or JSON, if the user's are."""
        schema = None
        if self.labels:
            label = {"label": {"type": "string", "enum": self.labels}}
            schema = {"type": "object", "properties": label, "required": ["label"], "additionalProperties": False}
        opening: list[Message] = [{"role": "system", "content": self.job}]
        for text, answer in self.shown:
            reply = json.dumps({"label": answer}, ensure_ascii=False) if schema else answer
            opening += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        chats = [Conversation([*opening, {"role": "user", "content": text}]) for text in texts]
        limit = max([REPLY_TOKENS, *(len(answer) for _, answer in self.shown)])
        sampling = Sampling(temperature=0, max_new_tokens=limit, seed=self.settings.seed)
        is_json = bool(self.shown) and answer_kind([answer for _, answer in self.shown]) == "json"
        answers = {}
        responses = self.teacher.client.respond(chats, sampling, schema) if chats else ()
        for text, (message, is_cut_off) in zip(texts, responses, strict=True):
            self.teacher.last_reply = reply = message["content"].strip()
            if schema or is_json:
                reply = self._from_json(reply)
            if reply and not is_cut_off and is_valid_text(reply):
                answers[text] = reply
        return answers

    def _from_json(self, reply: str) -> str:
        """Return the label or the JSON in a reply, or "" if it has none. A teacher may put a code fence around it."""
        bare = reply.removeprefix("```json").strip("` \n")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            value = json.loads(bare)
            if not self.labels:
                return bare if isinstance(value, dict | list) else ""
            return value["label"] if value["label"] in self.labels else ""
        return ""
