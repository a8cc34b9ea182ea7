"""Ollama's requests, and each as the OpenAI request that means the same."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from anycard.errors import AnycardError
from anycard.serve.router import settings
from anycard_engine.router.failures import bad_request

Json = dict[str, Any]


class Options(BaseModel):
    """Those that apply to one request. The rest, such as num_ctx, say how Ollama loads a model."""

    num_predict: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] | None = None

    def as_openai(self) -> Json:
        fields = self.model_dump(exclude={"num_predict", "seed", "repeat_penalty"})
        fields["repetition_penalty"] = self.repeat_penalty or None
        if self.top_p == 0:  # Ollama then keeps only the likeliest token, and vLLM would refuse.
            fields |= {"top_p": None, "top_k": 1}
        if self.seed is not None and self.seed >= 0:  # A negative one asks for a random seed.
            fields["seed"] = self.seed
        # Null lifts the limit of 16 tokens that a completion has by default.
        limit = self.num_predict if self.num_predict and self.num_predict > 0 else None
        return {name: one for name, one in fields.items() if one is not None} | {
            "max_tokens": limit
        }


class Function(BaseModel):
    name: str
    arguments: Json | None = None


class ToolCall(BaseModel):
    id: str | None = None
    function: Function


class Message(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class Request(BaseModel):
    model: str | None = None
    keep_alive: float | str | None = None

    @property
    def keep_s(self) -> float | None:
        try:
            if self.keep_alive in (None, ""):
                return None
            return settings.seconds(self.keep_alive, "keep_alive")
        except AnycardError as error:
            raise bad_request(error.cause, error.fix) from None


class Show(Request):
    name: str | None = None  # What older clients call the model.


class Embed(Request):
    input: str | list[str] | None = None
    prompt: str | None = None  # The input of the older route.
    truncate: bool | None = None
    dimensions: NonNegativeInt | None = None


class Generation(Request):
    stream: bool | None = None
    format: Literal["", "json"] | Json | None = None
    options: Options | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def sampling(self) -> Json:
        fields = (self.options or Options()).as_openai()
        if self.format == "json":
            fields["response_format"] = {"type": "json_object"}
        elif self.format:
            schema = {"name": "answer", "schema": self.format}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    def as_chat(self, messages: Sequence[Message]) -> Json:
        fields = self.sampling() | {"messages": _messages(messages)}
        last = fields["messages"][-1]
        # As in Ollama, the model goes on with an answer that the client has begun for it.
        if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if isinstance(self.think, str):
            fields["reasoning_effort"] = self.think
        elif self.think is not None:  # Templates know the switch by one of these two names.
            fields["chat_template_kwargs"] = {"enable_thinking": self.think, "thinking": self.think}
        if self.logprobs:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs or 0}
        return fields


class Chat(Generation):
    messages: list[Message] | None = None
    tools: list[Json] | None = None

    def as_openai(self) -> Json:
        tools = [
            {"type": "function", "function": tool.get("function")} for tool in self.tools or ()
        ]
        return self.as_chat(self.messages or ()) | ({"tools": tools} if tools else {})


class Generate(Generation):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[int] | None = None

    def require_supported(self) -> None:
        """Ignoring any of these would answer another question than the one that was asked."""
        for name, fix in {
            "suffix": "Write the model's fill-in tokens in the prompt, and set `raw`.",
            "template": "Apply it to the prompt yourself, and set `raw`.",
            "context": "Use /api/chat, with the earlier messages.",
        }.items():
            if getattr(self, name):
                raise bad_request(f"`{name}` is not supported", fix)

    def as_openai_chat(self) -> Json:
        system = [Message(role="system", content=self.system)] if self.system else []
        return self.as_chat(
            [*system, Message(role="user", content=self.prompt, images=self.images)]
        )

    def as_openai_completion(self) -> Json:
        if self.images:
            raise bad_request("images need the model's chat template", "Drop `raw`.")
        system = f"{self.system}\n\n" if self.system and not self.raw else ""
        fields = self.sampling() | {"prompt": f"{system}{self.prompt}"}
        return fields | ({"logprobs": self.top_logprobs or 0} if self.logprobs else {})


Kind = TypeVar("Kind", bound=Request)


def read(kind: type[Kind], body: Mapping[str, Any]) -> Kind:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        [first, *_] = error.errors(include_input=False)
        field = ".".join(map(str, first["loc"]))
        raise bad_request(f"`{field}` is unusable", f"{first['msg']}.") from None


def _messages(messages: Sequence[Message]) -> list[Json]:
    """OpenAI pairs a tool's result with its call by an id, and Ollama by its name or its order."""
    translated, unanswered = [], list[Json]()
    count = 0
    for message in messages:
        one: Json = {"role": message.role.lower(), "content": _content(message)}
        if message.thinking:
            one["reasoning"] = message.thinking
        if message.tool_calls:
            one["tool_calls"] = [
                _call(call, count + n) for n, call in enumerate(message.tool_calls)
            ]
            count += len(message.tool_calls)
            unanswered = list(one["tool_calls"])
        if one["role"] == "tool":
            one["tool_call_id"] = message.tool_call_id or _answered(message, unanswered)
        translated.append(one)
    return translated


def _content(message: Message) -> str | list[Json]:
    if not message.images:
        return message.content or ""
    # vLLM tells an image's type from its bytes. As a data URL, the text can name no file or host.
    urls = [f"data:image/png;base64,{image}" for image in message.images]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*parts, {"type": "text", "text": message.content or ""}]


def _call(call: ToolCall, number: int) -> Json:
    function = {"name": call.function.name, "arguments": json.dumps(call.function.arguments or {})}
    return {"id": call.id or _call_id(number), "type": "function", "function": function}


def _call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"call{number:05}"


def _answered(result: Message, unanswered: list[Json]) -> str:
    """The id of the call that `result` answers, which is taken off the list."""
    if not unanswered:
        return _call_id(0)
    named = (
        at for at, call in enumerate(unanswered) if call["function"]["name"] == result.tool_name
    )
    return str(unanswered.pop(next(named, 0))["id"])
