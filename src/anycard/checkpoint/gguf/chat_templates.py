"""The chat templates in a GGUF header."""

from collections.abc import Mapping
from typing import Any

KEY = "tokenizer.chat_template"
DEFAULT, TOOL_USE = "default", "tool_use"
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Gemma has no system role, so the system prompt opens the user's first turn.
GEMMA = (
    "{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{% endif %}"
    "{% if message.role == 'system' %}{{ message.content }}\n\n"
    "{% else %}{{ message.content | trim }}<end_of_turn>\n{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
OLLAMA_MARK = "tokenizer.ggml.add_padding_token"
# Jinja drops the line break after a comment, so the template still starts a line.
BOS_FIRST = "{{ bos_token }}{# llama.cpp starts this model's prompts with BOS. #}\n"


def read(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By name. If there are any, one of them is the default."""
    stated = {
        key.removeprefix(f"{KEY}.") if key != KEY else DEFAULT: value
        for key, value in metadata.items()
        if key == KEY or key.startswith(f"{KEY}.")
    }
    # llama.cpp also takes the name of a built-in format, which Jinja would send as the prompt.
    templates = {name: text for name, text in stated.items() if _is_jinja(text)}
    if DEFAULT in templates:
        return templates
    if TOOL_USE in templates:
        return {DEFAULT: templates[TOOL_USE]} | templates
    if stated.get(DEFAULT) == "chatml":
        return {DEFAULT: CHATML} | templates
    # Ollama's first Gemma 3 files have only a Go template, beside the file.
    if metadata.get("general.architecture") == "gemma3" and OLLAMA_MARK in metadata:
        return {DEFAULT: GEMMA} | templates
    return {}


def starting_with_bos(template: str, bos: str) -> str:
    """llama.cpp adds BOS to a chat, so some uploads take it out of the template. vLLM adds none."""
    return template if "bos_token" in template or bos in template else BOS_FIRST + template


def _is_jinja(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)
