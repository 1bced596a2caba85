"""The conversation loop of chat, evaluation and RL: generate a reply, run its tool calls, add the results, repeat."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..base.wording import plural
from ..dataset.documents.passages import Passage
from ..model.inference.completion import Completion, TokenOptions
from ..model.inference.context import check_length
from ..model.inference.generation import Scheduler
from ..model.inference.labels import label_constraint
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel
from ..text.messages import Message
from ..text.renderer import Renderer
from .documents import Documents, cite
from .reply import Reply, ReplyParser, parse_tool_call
from .structured import Structure, classifies, last_text_alone
from .tools import Toolbox


class Event(NamedTuple):
    """Something to show the user while an answer is streamed."""

    kind: Literal["reasoning", "content", "call", "result", "notice", "system", "sources"]
    text: str  # Reasoning and content come in pieces; the others come whole.


@dataclass(frozen=True)
class Assistant:
    """A model together with its sampling settings and its tools."""

    model: LanguageModel
    sampling: Sampling = field(default_factory=Sampling)
    toolbox: Toolbox = field(default_factory=Toolbox)
    thinking: bool | None = None  # None leaves it to the model's template.
    max_turns: int = 6  # The most replies to one question, which is one more than the rounds of tool calls.
    first_structure: Structure | None = None  # What the first reply to a question must be. None leaves it free.
    later_structure: Structure | None = None  # The same for the replies to tool results.
    documents: Documents | None = None  # They are searched for each question.

    def stream(self, messages: Sequence[Message]) -> "Answer":
        """Return an answer that is generated as it is iterated over."""
        return Answer(self, Scheduler(self.model), Renderer(self.model.tokenizer), messages)

    def answer_all(self, conversations: Sequence[Sequence[Message]]) -> list["Answer"]:
        """Answer all of the conversations in one batch."""
        scheduler = Scheduler(self.model)
        renderer = Renderer(self.model.tokenizer)
        answers = [Answer(self, scheduler, renderer, messages, draw) for draw, messages in enumerate(conversations)]
        scheduler.plan_batch()
        finish_all(scheduler, answers)
        return answers


class Answer:
    """The model's response to one user message: its replies and their tool results, up to a reply that calls no tool.

    `draw` selects the answer's random stream. `prompt` is the history's token ids, if the caller already has them.
    Only a rollout does, and it must sample from the whole policy, so it is not kept among a classifier's labels.
    """

    _parsed: Reply  # The current reply, as far as it has been generated.
    _parser: ReplyParser

    def __init__(
        self,
        assistant: Assistant,
        scheduler: Scheduler,
        renderer: Renderer,
        history: Sequence[Message],
        draw: int = 0,
        prompt: list[int] | None = None,
    ) -> None:
        self._assistant = assistant
        self._scheduler = scheduler
        self._renderer = renderer
        self._draw = draw
        self.messages: list[Message] = []  # Those that follow the history.
        self.completions: list[Completion] = []  # One for each reply.
        self.tokens = 0  # The number generated so far.
        self.done = False
        thinking = assistant.thinking
        options = None
        if not prompt and classifies(assistant.model, assistant.first_structure, assistant.toolbox.schemas, thinking):
            history, thinking, options = last_text_alone(history), None, TokenOptions(label_constraint(assistant.model))
        self._history = list(history)
        self.passages: list[Passage] = []  # Those of the documents that were put into the question.
        if assistant.documents:
            self._history, self.passages = assistant.documents.ground(
                history, assistant.model, assistant.sampling.max_new_tokens, assistant.toolbox.schemas
            )
        if not prompt:
            self._history = self._truncate_history(self._history)
            prompt = renderer.prompt(self._history, assistant.toolbox.schemas, thinking)
        self._dropped = len(history) - len(self._history)
        self._begin_reply(prompt, options)

    @property
    def completion(self) -> Completion:
        """The reply being generated."""
        return self.completions[-1]

    @property
    def text(self) -> str:
        """The final reply."""
        return self.messages[-1]["content"] if self.messages and self.messages[-1]["role"] == "assistant" else ""

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, rather than at a limit."""
        return self.done and self.completion.finish == "stop" and not self._parsed.calls

    def __iter__(self) -> Iterator[Event]:
        if self._dropped:
            dropped = plural(self._dropped, "earlier message")
            yield Event("notice", f"Left out {dropped} to fit the model's context.")
        while not self.done:
            self._scheduler.step()
            self.tokens += 1
            yield from self.advance()
        if self.passages:
            yield Event("sources", "; ".join(cite(self.passages)))
        elif self._assistant.documents:
            yield Event("notice", "Nothing in the documents matches the question, so the reply has no source.")

    def advance(self) -> list[Event]:
        """Return events for the text that the scheduler has added. If the reply has ended, also run its tool calls."""
        completion = self.completion
        previous = self._parsed
        reply = self._parser.parse(completion.text, bool(completion.finish))
        self._parsed = reply
        pieces = [
            Event("reasoning", reply.reasoning[len(previous.reasoning) :]),
            Event("content", reply.content[len(previous.content) :]),
        ]
        events = [piece for piece in pieces if piece.text]
        if completion.finish:
            events += self._end_reply(reply)
            self._scheduler.remove(completion)
        return events

    def _begin_reply(self, prompt: list[int], options: TokenOptions | None = None) -> None:
        assistant = self._assistant
        earlier = self.completions[-1] if self.completions else None
        self._parsed = Reply()
        self._parser = ReplyParser.after(assistant.model.tokenizer, prompt, assistant.toolbox.schemas)
        if structure := assistant.later_structure if earlier else assistant.first_structure:
            self._parser, options = structure.prepare(self._renderer, prompt, assistant.thinking)
        draw = self._draw * assistant.max_turns + len(self.completions)
        completion = self._scheduler.add(prompt, assistant.sampling, draw=draw, after=earlier, options=options)
        self.completions.append(completion)
        self.completion.keep_cache = True

    def _end_reply(self, reply: Reply) -> list[Event]:
        """Run the reply's tool calls and begin the next reply, or end the answer."""
        assistant = self._assistant
        completion = self.completion
        self.done = True
        self.messages.append(reply.message())
        if completion.finish == "length":
            return [Event("notice", f"The reply was cut off after {plural(len(completion.ids), 'token')}.")]
        if not reply.calls:
            return []
        if len(self.completions) >= assistant.max_turns:
            limit = plural(assistant.max_turns, "turn")
            return [Event("notice", f"The model was still calling tools at the limit of {limit}.")]
        events = []
        for call in reply.calls:
            result = assistant.toolbox.run(parse_tool_call(call))
            self.messages.append({"role": "tool", "content": result})
            events += [Event("call", call), Event("result", result)]
        results = self._renderer.ids_after_reply(
            [*self._history, *self.messages], assistant.toolbox.schemas, assistant.thinking
        )
        prompt = completion.prompt + completion.ids + results
        if len(prompt) >= assistant.model.context:
            return [*events, Event("notice", "The tools' results do not fit in the model's context.")]
        self.done = False
        self._begin_reply(prompt)
        return events

    def _truncate_history(self, history: list[Message]) -> list[Message]:
        """Drop the oldest exchanges until there is room to reply. The system prompt and the last question stay."""
        assistant = self._assistant
        # A model is of little use past the sequence length that it was trained with.
        limit = assistant.model.lineage.length or assistant.model.context
        max_prompt_len = limit - min(assistant.sampling.max_new_tokens, limit // 4)
        check_length(assistant.model, history[-1]["content"])
        starts = [index for index, message in enumerate(history) if message["role"] == "user"] or [0]

        def keep_from(start: int) -> list[Message]:
            return history[: starts[0]] + history[start:]

        def fits(start: int) -> bool:
            return self._renderer.prompt_length(keep_from(start), assistant.toolbox.schemas) <= max_prompt_len

        return keep_from(starts[bisect_left(starts[:-1], True, key=fits)])


def finish_all(scheduler: Scheduler, answers: Sequence[Answer]) -> None:
    """Generate the answers to their ends, in one batch. One that calls a tool keeps its KV cache for the next reply."""
    answer_of = {answer.completion: answer for answer in answers}
    while scheduler.busy:
        for completion in scheduler.step():
            if completion.finish:
                answer = answer_of.pop(completion)
                answer.advance()
                answer_of[answer.completion] = answer
