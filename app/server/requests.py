"""Validate and tokenize OpenAI requests. A field that would change the reply is honored or rejected, never ignored."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from ...base.errors import UserError
from ...chat.documents import Documents
from ...chat.json_schema import Schema
from ...chat.reply import ReplyParser
from ...chat.structured import classifies, last_text_alone, reply_structure, text_grammar
from ...dataset.documents.passages import Passage
from ...dataset.layouts.fields import BadField, as_text
from ...dataset.layouts.turns import read_tools, read_turns
from ...model.inference.completion import TokenOptions
from ...model.inference.context import PromptTooLong, check_length, check_prompt, raw_prompt
from ...model.inference.labels import label_constraint
from ...model.inference.sampling import Sampling
from ...model.language_model import LanguageModel
from ...text.messages import with_default_system
from ...text.renderer import Renderer
from .logprobs import spell

DEFAULT_SAMPLING = Sampling()
MAX_CHOICES = 16
MAX_TOP_LOG_PROBS = 20
SCHEMA_PLACE = "response_format.json_schema.schema"
# These fields have no effect on the reply.
METADATA_FIELDS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# These fields are not implemented. Each is accepted only with the value that turns it off.
UNSUPPORTED_FIELDS: dict[str, object] = {"best_of": 1, "suffix": "", "modalities": ["text"]}

StopString = Annotated[str, Field(max_length=256)]


class PreparedRequest(NamedTuple):
    """A request's tokenized prompts, and what is needed to parse their replies."""

    prompts: list[list[int]]
    stop: list[str]
    options: TokenOptions
    parser: ReplyParser = ReplyParser()
    parallel_calls: bool = True
    echoes: tuple[str, ...] = ()  # Each prompt's text, if the response repeats it.
    passages: list[Passage] | None = None  # Those that went into the question, if the server has documents.


class StreamOptions(BaseModel):
    include_usage: bool = False


class NamedSchema(BaseModel):
    """Every schema is enforced, whatever `strict` says, and the model is shown neither its name nor its description."""

    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Schema | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise BadField("response_format", 'needs a json_schema if its type is "json_schema", and none otherwise')
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class BaseRequest(BaseModel):
    """The fields that both completion routes accept."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat()
    echo: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOG_PROBS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, off_value in UNSUPPORTED_FIELDS.items():
            if fields.get(name) not in (None, off_value):
                raise ValueError(f"{name} is not supported by this server, except as {json.dumps(off_value)}")
        dropped = {*METADATA_FIELDS, *UNSUPPORTED_FIELDS}
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def generates(self) -> bool:
        """Whether any token is asked for. A request for none wants only its prompt back, with log-probabilities."""
        return (self.max_completion_tokens or self.max_tokens) != 0

    @property
    def num_replies(self) -> int:
        return self.n

    def sampling(self, defaults: Sampling) -> Sampling:
        """Return the server's sampling settings, overridden by those in the request."""
        requested: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's clients send -1 for no limit.
            "min_p": self.min_p,
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,  # OpenAI allows 0, and Sampling does not.
            "repetition_penalty": self.repetition_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "seed": self.seed,
            "max_new_tokens": self.max_completion_tokens or self.max_tokens or None,
        }
        given = {name: value for name, value in requested.items() if value is not None}
        return replace(defaults, **given, explicit=defaults.explicit.union(given))

    def _checked_bias(self, model: LanguageModel) -> dict[int, float]:
        _check_ids(model, list(self.logit_bias), "logit_bias")
        return self.logit_bias


class TextRequest(BaseRequest):
    """The body of a /v1/completions request."""

    prompt: list[str] | list[list[StrictInt]] = Field(min_length=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOG_PROBS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        several = prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]
        are_ids = all(isinstance(each, list) and all(type(token) is int for token in each) for each in several)
        if not (are_ids or all(isinstance(each, str) for each in several)):
            raise ValueError("must be a text, a list of token ids, or a list of either")
        return several

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def num_replies(self) -> int:
        return self.n * len(self.prompt)

    def prepare(self, model: LanguageModel) -> PreparedRequest:
        if self.top_logprobs:
            raise BadField("top_logprobs", "belongs to chat requests. Here, logprobs gives that number")
        if not (self.generates or self.echo):
            raise BadField("max_tokens", "can be 0 only with echo")
        grammar = text_grammar(model.tokenizer, self.response_format.required_schema(), SCHEMA_PLACE)
        options = TokenOptions(grammar, self._checked_bias(model), self.logprobs)
        prompts = [check_prompt(model, _prompt_ids(model, prompt)) for prompt in self.prompt]
        echoes = []
        if self.echo:
            echoes = [each if isinstance(each, str) else spell(model.tokenizer, each) for each in self.prompt]
        return PreparedRequest(prompts, self.stop_strings, options, echoes=tuple(echoes))


def _prompt_ids(model: LanguageModel, prompt: str | list[int]) -> list[int]:
    if isinstance(prompt, str):
        return raw_prompt(model, as_text(prompt, "prompt"))
    _check_ids(model, prompt, "prompt")
    return prompt


def _check_ids(model: LanguageModel, ids: list[int], field: str) -> None:
    vocab_size = len(model.tokenizer)
    for token in ids:
        if not 0 <= token < vocab_size:
            raise BadField(field, f"has the token id {token}, but this model's ids are 0 to {vocab_size - 1}")


class NamedFunction(BaseModel):
    name: str = Field(min_length=1)


class NamedTool(BaseModel):
    function: NamedFunction


class ChatTemplateKwargs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    open_thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatRequest(BaseRequest):
    """The body of a /v1/chat/completions request."""

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=2048)
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    open_thinking: bool | None = None
    chat_template_kwargs: ChatTemplateKwargs = ChatTemplateKwargs()

    def prepare(
        self, model: LanguageModel, documents: Documents | None = None, defaults: Sampling = DEFAULT_SAMPLING
    ) -> PreparedRequest:
        if not model.lineage.chats:
            raise UserError("This model has not been tuned to chat. Use /v1/completions, or run `kindling sft` on it.")
        self._check_fields()
        renderer = Renderer(model.tokenizer)
        conversation = read_turns(self.messages, "messages")
        messages = conversation.messages
        tools = read_tools(self.tools) + conversation.tools
        if self.tool_choice == "none":
            tools = []
        if tools:
            renderer.require_tools()
        if not messages:
            raise BadField("messages", "has no message to answer")
        messages = with_default_system(messages, model.lineage.system)
        schema = self.response_format.required_schema()
        structure = reply_structure(renderer, schema, tools, self._must_call(), self.parallel_tool_calls, SCHEMA_PLACE)
        thinking = self._requested_thinking()
        options = TokenOptions()
        if classifies(model, structure, tools, thinking):
            messages, thinking, options = last_text_alone(messages), None, TokenOptions(label_constraint(model))

        check_length(model, renderer.text(messages, tools, add_generation_prompt=True))
        passages = None
        if documents:
            messages, passages = documents.ground(messages, model, self.sampling(defaults).max_new_tokens, tools)
        length = renderer.prompt_length(messages, tools)
        if length >= model.context:
            raise PromptTooLong(length, model.context)
        prompt = check_prompt(model, renderer.prompt(messages, tools, thinking))

        parser = ReplyParser.after(model.tokenizer, prompt, tools)
        stop = list(self.stop_strings)
        if structure:
            parser, options = structure.prepare(renderer, prompt, thinking)
        elif tools and not self.parallel_tool_calls and parser.form.calls.end:
            stop.append(parser.form.calls.end)
        top_log_probs = self.top_logprobs if self.logprobs else None
        options = replace(options, logit_bias=self._checked_bias(model), top_log_probs=top_log_probs)
        return PreparedRequest([prompt], stop, options, parser, self.parallel_tool_calls, passages=passages)

    def _must_call(self) -> bool | str:
        if isinstance(self.tool_choice, NamedTool):
            return self.tool_choice.function.name
        return self.tool_choice == "required"

    def _check_fields(self) -> None:
        if self.echo:
            raise BadField("echo", "belongs to /v1/completions")
        if not self.generates:
            raise BadField("max_tokens", "must be at least 1")
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "needs logprobs to be true")

    def _requested_thinking(self) -> bool | None:
        """Return the first of the thinking options that the request sets, or None. Thinking has no levels of effort."""
        kwargs = self.chat_template_kwargs
        by_effort = self.reasoning_effort != "none" if self.reasoning_effort else None
        options = (self.open_thinking, kwargs.open_thinking, kwargs.enable_thinking, by_effort)
        return next((option for option in options if option is not None), None)
