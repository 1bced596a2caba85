"""The one path from messages to a reply, for the terminal, the page, the server, Python, evaluation and rollouts.

`Assistant.prompt` turns messages into a `Prompt`. An `Exchange` gives that to the scheduler, parses the text that comes
back, runs the reply's tool calls, adds their results, and goes on until a reply calls no tool.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Literal, NamedTuple

from ..base.errors import UserError
from ..base.wording import plural
from ..dataset.documents.search.passages import Passage
from ..dataset.layouts.fields import BadField
from ..dataset.layouts.turns import read_tools, read_turns
from ..model.inference.completion import Completion, TextStream, TokenOptions
from ..model.inference.context import check_prompt, document_prompt
from ..model.inference.labels import label_constraint
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import Scheduler
from ..model.language_model import LanguageModel
from ..text.messages import Message, ToolSchema, with_default_system
from ..text.renderer import Renderer
from .documents import Documents
from .json_schema import Schema
from .reply import ReplyParser, ReplyParts, parse_tool_call
from .structured import reply_structure, text_grammar
from .tools import Toolbox
from .window import ContextWindow


def read_messages(messages: object, tools: object = None) -> tuple[list[Message], list[ToolSchema]]:
    """Check a caller's messages and tools. They are read as training data is, so that both give the same prompt."""
    try:
        conversation = read_turns(messages, "messages")
        schemas = read_tools(tools) + conversation.tools
    except BadField as error:
        raise UserError(str(error)) from None
    if not conversation.messages:
        raise UserError("messages has no message to answer")
    return conversation.messages, schemas


class Prompt(NamedTuple):
    """The tokens that a reply follows, with all that it takes to generate and read that reply."""

    assistant: "Assistant"
    ids: list[int]
    options: TokenOptions
    parser: ReplyParser | None = None  # None for plain text, which has no reasoning and no calls.
    messages: Sequence[Message] = ()  # What `ids` were rendered from.
    passages: list[Passage] | None = None  # Those in the last question. None if no documents were searched.
    dropped: int = 0  # The number of earlier messages that did not fit.
    reply: str | None = None  # The documents' own reply. It replaces the model's, unless that calls a tool.


@dataclass(frozen=True)
class Assistant:
    """A model, and how it is to answer."""

    model: LanguageModel
    sampling: Sampling = field(default_factory=Sampling)
    toolbox: Toolbox = field(default_factory=Toolbox)
    thinking: bool | None = None  # None leaves it to the model's template.
    max_turns: int = 6  # The most replies to one question, which is one more than the rounds of tool calls.
    system: str | None = None  # The system prompt for a conversation that has none.
    documents: Documents | None = None  # They are searched for each question.
    schema: Schema | None = None  # A reply that calls no tool is JSON that follows it.
    schema_place: str = "json_schema"  # What a message about the schema calls it.
    must_call: bool | str = False  # Whether the first reply has to call a tool, or the name of the one to call.
    parallel_calls: bool = True  # Whether one reply may make several calls.
    options: TokenOptions = field(default_factory=TokenOptions)
    prefill: Message | None = None  # The start of the first reply. Only what follows it is returned.
    user: Callable[[str], str | None] | None = None  # An environment, which answers each reply until it returns None.

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model.tokenizer)

    def stream(self, messages: Sequence[Message]) -> "Exchange":
        """Return an exchange that is generated as it is iterated over."""
        return Exchange(Scheduler(self.model), self.prompt(messages))

    def continue_text(self, text: str) -> "Exchange":
        """Return the same for plain text, which the model continues."""
        (prompt,) = self.text_prompts([document_prompt(self.model, text)])
        return Exchange(Scheduler(self.model), prompt)

    def answer_all(self, conversations: Sequence[Sequence[Message]]) -> list["Exchange"]:
        """Answer all of the conversations in one batch."""
        return answer_together(self.model, map(self.prompt, conversations))

    def prompt(self, messages: Sequence[Message], truncate: bool = True) -> Prompt:
        """Choose what the model sees of a conversation, and render it. One too long is truncated, or else refused."""
        assistant, model, tools = self, self.model, self.toolbox.schemas
        messages = with_default_system(messages, self.system)
        if model.lineage.labels and self.schema is None and not (tools or self.thinking):  # It is to classify.
            messages = _last_text_alone(messages)
            assistant = replace(self, thinking=None, options=replace(self.options, grammar=label_constraint(model)))
        window = ContextWindow(model, self.sampling.max_new_tokens, tools)
        if not truncate:
            window.check(messages)
        passages = reply = None
        if self.documents:
            any_text = self.schema is None and not self.must_call and not assistant.options.grammar
            grounded = self.documents.ground(messages, model, self.sampling.max_new_tokens, tools, any_text)
            messages, passages, reply = grounded
            reply = reply and reply.removeprefix(self.prefill["content"] if self.prefill else "")
        kept = window.truncate(messages) if truncate else messages
        return assistant.render(kept)._replace(passages=passages, dropped=len(messages) - len(kept), reply=reply)

    def render(self, messages: Sequence[Message], ids: list[int] | None = None) -> Prompt:
        """Return the prompt of exactly these messages. After a tool call, `ids` has the tokens that were sampled."""
        tools = self.toolbox.schemas
        must_call = False if ids else self.must_call
        structure = reply_structure(
            self.renderer, self.schema, tools, must_call, self.parallel_calls, self.schema_place
        )
        prefill = self.prefill if not ids and self.prefill and self.prefill["content"] else None
        if prefill:
            if structure or self.options.grammar or self.thinking:
                raise UserError(
                    "The last message is the assistant's, and cannot be continued in a set form, or with thinking."
                )
            ids = self.renderer.unfinished([*messages, prefill], tools)
        ids = check_prompt(self.model, ids or self.renderer.prompt(messages, tools, self.thinking))
        parser, options = ReplyParser.after(self.model.tokenizer, ids, tools), self.options
        if prefill:  # A first space now stands between two words.
            parser = replace(parser, form=parser.form._replace(leading_space=False))
        if structure:
            parser, grammar = structure.prepare(self.renderer, ids, self.thinking)
            options = replace(options, grammar=grammar)
        elif tools and not self.parallel_calls:
            options = replace(options, stop=[*options.stop, parser.form.calls.end])
        return Prompt(self, ids, options, parser, messages)

    def text_prompts(self, texts: Iterable[list[int]]) -> list[Prompt]:
        """Return the prompts for continuing these tokens as plain text."""
        options = replace(self.options, grammar=text_grammar(self.model.tokenizer, self.schema, self.schema_place))
        return [Prompt(self, check_prompt(self.model, ids), options) for ids in texts]


def _last_text_alone(messages: list[Message]) -> list[Message]:
    """Return the system prompt and the last user turn, which is all that a classifier saw in training."""
    system = [message for message in messages if message["role"] == "system"]
    return system[:1] + [message for message in messages if message["role"] == "user"][-1:] or messages


class Event(NamedTuple):
    """Something to show the user while an exchange is streamed."""

    kind: Literal["reasoning", "content", "call", "result", "notice", "system", "sources"]
    text: str  # Reasoning and content come in pieces; the others come whole.


class Exchange:
    """All that follows one prompt: the model's replies and their tool results, up to a reply that calls no tool."""

    parts: ReplyParts  # The current reply, as far as it has been generated.
    _parser: ReplyParser | None

    def __init__(self, scheduler: Scheduler, prompt: Prompt, stream_id: int = 0) -> None:
        """Queue the first reply. `stream_id` selects the exchange's random stream."""
        self.scheduler = scheduler
        self.prompt = prompt
        self._draw = stream_id
        self.messages: list[Message] = []  # Those that follow the prompt's.
        self.completions: list[Completion] = []  # One for each reply.
        self._begin_reply(prompt)

    @property
    def completion(self) -> Completion:
        """The reply being generated."""
        return self.completions[-1]

    @property
    def tokens(self) -> int:
        """The number of tokens generated so far."""
        return sum(len(completion.ids) for completion in self.completions)

    @property
    def text(self) -> str:
        """The final reply."""
        return self.messages[-1]["content"] if self.messages and self.messages[-1]["role"] == "assistant" else ""

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, rather than at a limit."""
        has_stopped = self.done and self.completion.finish == "stop"
        return has_stopped and not self.parts.calls and self.messages[-1]["role"] == "assistant"

    def __iter__(self) -> Iterator[Event]:
        prompt = self.prompt
        documents = None if prompt.passages is None else prompt.assistant.documents
        if prompt.dropped:
            yield Event("notice", f"Left out {plural(prompt.dropped, 'earlier message')} to fit the model's context.")
        while not self.done:
            self.scheduler.step()
            yield from self.advance()
        if prompt.passages:
            yield Event("sources", "; ".join(dict.fromkeys(passage.source for passage in prompt.passages)))
        elif documents and not documents.decline:
            yield Event("notice", "Nothing in the documents matches the question, so the reply has no source.")
        if documents and documents.index.vectors and (share := documents.index.vectors.matrix.share_done) < 1:
            yield Event("notice", f"{share:.0%} of the documents are searched by meaning so far, the rest by words.")

    def advance(self) -> list[Event]:
        """Return events for the text that the scheduler has added. If the reply has ended, also run its tool calls."""
        completion, previous = self.completion, self.parts
        text, ended = completion.text, bool(completion.finish)
        self.parts = self._parser.parse(text, ended) if self._parser else ReplyParts(content=text)
        if self._fixed_reply and not (ended and self.parts.calls):
            self.parts = ReplyParts(content=self._fixed_reply if ended else "")
            completion.finish = "stop" if ended else None
        pieces = [
            Event("reasoning", self.parts.reasoning[len(previous.reasoning) :]),
            Event("content", self.parts.content[len(previous.content) :]),
        ]
        events = [piece for piece in pieces if piece.text]
        if ended:
            events += self._end_reply()
            self.scheduler.remove(completion)
        return events

    def _begin_reply(self, prompt: Prompt) -> None:
        assistant = prompt.assistant
        self.done = False
        self.parts = ReplyParts()
        self._parser, self._fixed_reply = prompt.parser, prompt.reply
        if prompt.reply and (prompt.passages or not assistant.toolbox.schemas):  # Nothing needs to be generated.
            self.completions.append(Completion(prompt.ids, assistant.sampling, Random(), TextStream(), finish="stop"))
            return
        earlier = self.completion if self.completions else None
        stream_id = self._draw * assistant.max_turns + len(self.completions)
        self.completions.append(self.scheduler.add(prompt.ids, assistant.sampling, stream_id, earlier, prompt.options))
        self.completion.keep_cache = True

    def _end_reply(self) -> list[Event]:
        """Add what the reply's tools or its environment answer, and begin the next reply. Or else end the exchange."""
        assistant, completion = self.prompt.assistant, self.completion
        self.done = True
        if not assistant.parallel_calls:  # In some formats, the mark that stops the reply closes a list of calls.
            self.parts = replace(self.parts, calls=self.parts.calls[:1])
        self.messages.append(self.parts.message())
        if completion.finish == "length" and (self._parser or completion.constraint):  # Plain text has no end to miss.
            return [Event("notice", f"The reply was cut off after {plural(len(completion.ids), 'token')}.")]
        if not self.parts.calls:
            if (observation := assistant.user(self.parts.content) if assistant.user else None) is None:
                return []
            self.messages.append({"role": "user", "content": observation})
        if len(self.completions) >= assistant.max_turns:
            limit = plural(assistant.max_turns, "turn")
            return [Event("notice", f"The model was still calling tools at the limit of {limit}.")]
        events = []
        for call in self.parts.calls:
            result = assistant.toolbox.run(parse_tool_call(call))
            self.messages.append({"role": "tool", "content": result})
            events += [Event("call", call), Event("result", result)]
        messages = [*self.prompt.messages, *self.messages]
        results = assistant.renderer.ids_after_reply(messages, assistant.toolbox.schemas, assistant.thinking)
        ids = completion.prompt + completion.ids + results
        if len(ids) >= assistant.model.context:
            return [*events, Event("notice", "The tools' results do not fit in the model's context.")]
        self._begin_reply(assistant.render(messages, ids))
        return events


def answer_together(model: LanguageModel, prompts: Iterable[Prompt]) -> list[Exchange]:
    """Return the prompts' finished exchanges, which are generated in one batch."""
    scheduler = Scheduler(model)
    exchanges = [Exchange(scheduler, prompt, stream_id) for stream_id, prompt in enumerate(prompts)]
    scheduler.plan_batch()
    finish_all(scheduler, exchanges)
    return exchanges


def finish_all(scheduler: Scheduler, exchanges: Sequence[Exchange]) -> None:
    """Generate the exchanges to their ends, in one batch. One that calls a tool keeps its KV cache for what follows."""
    for exchange in exchanges:
        if exchange.completion.finish and not exchange.done:  # Its reply was given by the documents.
            exchange.advance()
    exchange_of = {exchange.completion: exchange for exchange in exchanges}
    while scheduler.busy:
        for completion in scheduler.step():
            if completion.finish:
                exchange = exchange_of.pop(completion)
                exchange.advance()
                exchange_of[exchange.completion] = exchange
