"""Turn OpenAI's requests into prompts. A field that would change the reply is honored or rejected, never ignored."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from ...base.errors import UserError
from ...chat.conversation import Assistant, Prompt, read_messages
from ...chat.json_schema import Schema
from ...chat.tools import Toolbox
from ...model.inference.completion import TokenOptions
from ...model.inference.context import raw_prompt
from ...model.inference.sampling import Sampling
from ...model.language_model import LanguageModel
from ...text.messages import ToolSchema
from .fields import own_fields

MAX_CHOICES = 16
MAX_TOP_LOG_PROBS = 20
MAX_STOP_STRINGS = 128
MAX_FIELDS = 200
RESPONSES_FIELDS = ("input", "instructions", "max_output_tokens", "text", "previous_response_id")
NO_LIMIT = -1  # As `max_tokens` and `top_k`, this is what llama.cpp's and vLLM's clients send for none.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
StopString = Annotated[str, Field(max_length=256)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    """Every schema is enforced, whatever `strict` says, and the model is shown neither its name nor its description."""

    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Schema | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise UserError('response_format needs a json_schema if its type is "json_schema", and none otherwise')
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class BaseRequest(BaseModel):
    """The fields that every route for text accepts."""

    model_config = ConfigDict(allow_inf_nan=False)
    SCHEMA_PLACE: ClassVar[str] = "response_format.json_schema.schema"

    max_tokens: int | None = Field(None, ge=NO_LIMIT)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=NO_LIMIT)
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
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has more than {MAX_FIELDS} fields")
        return own_fields(
            fields, cls.field_names(), {*ChatRequest.field_names(), *TextRequest.field_names(), *RESPONSES_FIELDS}
        )

    @classmethod
    def field_names(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @property
    def generates(self) -> bool:
        """Whether any token is asked for. A request for none wants only its prompt back, with log-probabilities."""
        return (self.max_completion_tokens or self.max_tokens) != 0

    @property
    def num_replies(self) -> int:
        return self.n

    def required_schema(self) -> Schema | None:
        return self.response_format.required_schema()

    def _assistant(self, default: Assistant, options: TokenOptions) -> Assistant:
        """Return the server's assistant, with the settings that the request overrides."""
        max_tokens = self.max_completion_tokens or self.max_tokens or None
        requested: dict[str, Any] = self.model_dump(include=set(Sampling.flags())) | {
            "top_k": 0 if self.top_k == NO_LIMIT else self.top_k,
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,  # OpenAI allows 0, and Sampling does not.
            "max_new_tokens": default.model.context if max_tokens == NO_LIMIT else max_tokens,
        }
        given = {name: value for name, value in requested.items() if value is not None}
        sampling = replace(default.sampling, **given, explicit=default.sampling.explicit.union(given))
        _check_ids(default.model, list(self.logit_bias), "logit_bias")
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return replace(
            default,
            sampling=sampling.for_model(default.model.lineage),
            schema=self.required_schema(),
            schema_place=self.SCHEMA_PLACE,
            options=replace(options, logit_bias=self.logit_bias, stop=stop),
        )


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

    def prompts(self, default: Assistant) -> list[Prompt]:
        if self.top_logprobs:
            raise UserError("top_logprobs belongs to chat requests. Here, logprobs gives that number")
        if not (self.generates or self.echo):
            raise UserError("max_tokens can be 0 only with echo")
        scores = self.echo and (self.logprobs is not None or not self.generates)
        options = TokenOptions(top_log_probs=self.logprobs, score_prompt=scores, score_only=not self.generates)
        return self._assistant(default, options).text_prompts(_prompt_ids(default.model, each) for each in self.prompt)


def _prompt_ids(model: LanguageModel, prompt: str | list[int]) -> list[int]:
    if isinstance(prompt, str):
        return raw_prompt(model, prompt)
    _check_ids(model, prompt, "prompt")
    return prompt


def _check_ids(model: LanguageModel, ids: list[int], field: str) -> None:
    vocab_size = len(model.tokenizer)
    for token in ids:
        if not 0 <= token < vocab_size:
            raise UserError(f"{field} has the token id {token}, but this model's ids are 0 to {vocab_size - 1}")


class NamedFunction(BaseModel):
    name: str = Field(min_length=1)


class NamedTool(BaseModel):
    function: NamedFunction

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, tool: Any) -> Any:
        """/v1/responses has the name beside the type."""
        return {"function": tool} | tool if isinstance(tool, dict) and tool.get("type") == "function" else tool


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, choice: Any) -> Any:
        """/v1/chat/completions has these fields one level further in."""
        inner = choice.get("allowed_tools") if isinstance(choice, dict) else None
        return choice | inner if isinstance(inner, dict) else choice

    def among(self, tools: list[ToolSchema]) -> list[ToolSchema]:
        names = {tool.function.name for tool in self.tools}
        if names - {tool["function"]["name"] for tool in tools}:
            raise UserError("tool_choice allows a tool that is not in tools.")
        return [tool for tool in tools if tool["function"]["name"] in names]


class Reasoning(BaseModel):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: None = None  # Thinking has no limit of its own.


class ChatTemplateKwargs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    open_thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatRequest(BaseRequest):
    """The body of a /v1/chat/completions request."""

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=2048)
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    open_thinking: bool | None = None
    chat_template_kwargs: ChatTemplateKwargs = ChatTemplateKwargs()
    continue_final_message: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"

    def prompts(self, default: Assistant) -> list[Prompt]:
        if not default.model.lineage.chats:
            raise UserError("This model has not been tuned to chat. Use /v1/completions, or run `kindling sft` on it.")
        if self.echo:
            raise UserError("echo belongs to /v1/completions")
        if not self.generates:
            raise UserError("max_tokens must be at least 1")
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs to be true")
        messages, tools = read_messages(_results_in_order(self.messages), self.tools)
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            tools, choice = choice.among(tools), choice.mode
        assistant = replace(
            self._assistant(default, TokenOptions(top_log_probs=self.top_logprobs if self.logprobs else None)),
            toolbox=Toolbox(declared=[] if choice == "none" else tools),
            must_call=choice.function.name if isinstance(choice, NamedTool) else choice == "required",
            parallel_calls=self.parallel_tool_calls,
            thinking=self._requested_thinking(),
        )
        if assistant.toolbox.schemas:
            assistant.renderer.require_tools()
        last = messages[-1]
        if messages[1:] and last["role"] == "assistant" and "tool_calls" not in last and self.continue_final_message:
            assistant, messages = replace(assistant, prefill=last), messages[:-1]
        return [assistant.prompt(messages, truncate=self.truncation == "auto")]

    def _requested_thinking(self) -> bool | None:
        """Return the first of the thinking options that the request sets, or None. Thinking has no levels of effort."""
        kwargs, effort = self.chat_template_kwargs, self.reasoning_effort or self.reasoning.effort
        by_effort = effort != "none" if effort else self.reasoning.enabled
        options = (self.open_thinking, kwargs.open_thinking, kwargs.enable_thinking, by_effort)
        return next((option for option in options if option is not None), None)


def _results_in_order(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put tools' results in the order of their calls. A prompt has no ids, so that order is all that pairs them."""
    ordered: list[dict[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        calls = ordered[-1].get("tool_calls") if are_results and ordered else None
        ids = [call.get("id") for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
        places = {str(call_id): place for place, call_id in enumerate(ids)}
        ordered += sorted(group, key=lambda result: places.get(str(result.get("tool_call_id")), len(ids)))
    return ordered
