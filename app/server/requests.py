"""OpenAI's requests. A field that would change the reply is honoured or refused, never ignored."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...chat.conversation import opens_thinking
from ...chat.reply import CALL, END_CALL
from ...dataset.fields import BadField, as_text
from ...dataset.layouts.turns import read_tools, read_turns
from ...device.errors import UserError
from ...model.context import PromptTooLong, check_length, check_prompt, document_prompt
from ...model.folder import LanguageModel
from ...model.renderer import Renderer
from ...model.sampling import Sampling

MOST_CHOICES = 16
# These say nothing about the reply.
LABELS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
# These are not implemented, and pass only with the value that turns them off.
ONLY_OFF: dict[str, object] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "logprobs", "top_logprobs", "echo"), 0),
    **{"logit_bias": {}, "response_format": {"type": "text"}, "best_of": 1, "suffix": ""},
}

Stop = Annotated[str, Field(max_length=256)]


class Prepared(NamedTuple):
    prompts: list[list[int]]
    stop: list[str]
    opening: str = ""  # The start of the reply, written for the model.
    thinking: bool = False
    tools: bool = False


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, off in ONLY_OFF.items():
            if fields.get(name) not in (None, off):
                raise ValueError(f"{name} is not supported by this server")
        return {name: value for name, value in fields.items() if value is not None and name not in (*LABELS, *ONLY_OFF)}

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: Sampling) -> Sampling:
        asked = {name: getattr(self, name) for name in ("temperature", "top_k", "repetition_penalty", "seed")}
        asked["max_new_tokens"] = self.max_completion_tokens or self.max_tokens
        asked["top_p"] = 1e-9 if self.top_p == 0 else self.top_p
        return replace(defaults, **{name: value for name, value in asked.items() if value is not None})


class TextRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MOST_CHOICES)]

    def prepare(self, model: LanguageModel) -> Prepared:
        texts = [as_text(text, "prompt") for text in ([self.prompt] if isinstance(self.prompt, str) else self.prompt)]
        return Prepared([check_prompt(model, document_prompt(model, text)) for text in texts], self.stops)


class NamedFunction(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: NamedFunction


class Switches(BaseModel):
    model_config = ConfigDict(extra="forbid")

    open_thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatRequest(Request):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=2048)
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    open_thinking: bool | None = None
    chat_template_kwargs: Switches = Switches()

    def prepare(self, model: LanguageModel) -> Prepared:
        if not model.lineage.chats:
            raise UserError("This model has not been tuned to chat. Use /v1/completions, or run `kindling sft` on it.")
        renderer = Renderer(model.tokenizer)
        conversation = read_turns(self.messages, "messages")
        messages, tools = conversation.messages, read_tools(self.tools) + conversation.tools
        tools = [] if self.tool_choice == "none" else tools
        if tools:
            renderer.require_tools()
        if not messages:
            raise BadField("messages", "holds nothing to answer")
        opening, switches = self._opening([tool["function"]["name"] for tool in tools]), self.chat_template_kwargs
        wishes = (self.open_thinking, switches.open_thinking, switches.enable_thinking)
        thinking = False if opening else next((wish for wish in wishes if wish is not None), None)
        check_length(model, renderer.text(messages, tools, prompt=True))
        if (length := renderer.length(messages, tools)) >= model.context:
            raise PromptTooLong(length, model.context)
        prompt = renderer.prompt(messages, tools, thinking) + model.tokenizer.encode(opening, continuing=True)
        stop = [*self.stops, *([END_CALL] if tools and not self.parallel_tool_calls else [])]
        return Prepared([check_prompt(model, prompt)], stop, opening, opens_thinking(model, prompt), bool(tools))

    def _opening(self, offered: list[str]) -> str:
        """A call is required by beginning it."""
        if self.tool_choice in ("auto", "none"):
            return ""
        name = self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None
        if not offered or name not in (None, *offered):
            raise BadField("tool_choice", "asks for a tool that is not in tools")
        return (
            f"{CALL}\n" if name is None else f'{CALL}\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments":'
        )
