"""Checks that the server holds a model to a JSON schema."""

import json
import re
from typing import Any
from unittest import SkipTest

from anycard.serve.smoke.deep.chat import Chat, Refused, is_stuck, skip_if_still_thinking, user
from anycard.serve.smoke.discovery import BAD_REQUEST, UNSUPPORTED

Schema = dict[str, Any]

TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
ABOUT_SCHEMAS = re.compile(r"response_format|json_schema|structured.output", re.IGNORECASE)
SCHEMA_FIX = (
    "The server does not enforce the schema. Try without --speculative-config, with the model's "
    "own --reasoning-parser, or with another backend in --structured-outputs-config."
)
ENDLESS_FIX = (
    "If the model writes endless spaces, start the server with --structured-outputs-config "
    """'{"backend": "xgrammar", "disable_any_whitespace": true}'."""
)


def _object(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# The questions do not give these keys or this enum, so a model cannot match them unless forced.
PERSON = _object(
    first_name={"type": "string"},
    age_in_years={"type": "integer"},
    has_a_pet={"type": "boolean"},
    record_kind={"type": "string", "enum": ["person-v1", "person-v2"]},
)
PERSON_QUESTION = "Anna is 34 years old and has a cat. Describe her in JSON."
ITEM = _object(fruit_name={"type": "string"}, how_many={"type": "integer"})
ORDER = _object(order_lines={"type": "array", "items": ITEM, "minItems": 2, "maxItems": 2})
ORDER_QUESTION = "I want 3 apples and 7 pears. Write my order in JSON."


def test_whole_json_schema(chat: Chat) -> None:
    _require_json(chat, PERSON_QUESTION, PERSON, ("anna", "34"))


def test_streamed_json_schema(chat: Chat) -> None:
    _require_json(chat, ORDER_QUESTION, ORDER, ("apple", "pear"), stream=True)


def _require_json(
    chat: Chat, question: str, schema: Schema, expected: tuple[str, ...], **fields: Any
) -> None:
    described = {"name": "answer", "strict": True, "schema": schema}
    fields["response_format"] = {"type": "json_schema", "json_schema": described}
    try:
        reply = chat.ask([user(question)], **fields)
    except Refused as refusal:
        is_explained = ABOUT_SCHEMAS.search(refusal.said) or UNSUPPORTED.search(refusal.said)
        if refusal.status in (*BAD_REQUEST, 501) and is_explained:
            raise SkipTest(
                f"the server takes no JSON schema: {refusal.said}. "
                "In vLLM, --structured-outputs-config chooses a backend that does."
            ) from None
        raise
    skip_if_still_thinking(reply)
    if reply.is_cut_off:
        fix = ENDLESS_FIX if is_stuck(reply) else SCHEMA_FIX
        raise chat.failure("the JSON never ends", reply, fix)
    try:
        # A client parses all of the content, so thoughts or a code fence in it are faults.
        value = json.loads(reply.content)
    except ValueError:
        raise chat.failure("the answer is not JSON alone", reply, SCHEMA_FIX) from None
    if fault := schema_fault(value, schema):
        raise chat.failure(fault, reply, SCHEMA_FIX)
    # A grammar makes valid JSON of a broken model's noise too.
    if not all(word in reply.content.lower() for word in expected):
        fix = "The model's output is wrong. Run `anycard verify` to try the card's kernels."
        raise chat.failure(f"the JSON is valid, but lacks {' or '.join(expected)}", reply, fix)


def schema_fault(value: Any, schema: Schema, path: str = "the JSON") -> str | None:
    """Where `value` breaks `schema`. This knows only the keywords that the schemas above use."""
    if type(value) is not TYPES[schema["type"]]:
        return f"{path} is not of type {schema['type']}"
    if "enum" in schema and value not in schema["enum"]:
        return f"{path} is not one of {schema['enum']}"
    parts = []
    if isinstance(value, dict):
        if set(value) != set(schema["properties"]):
            return f"{path} does not have exactly the keys {schema['required']}"
        parts = [(value[key], part, key) for key, part in schema["properties"].items()]
    elif isinstance(value, list):
        if not schema["minItems"] <= len(value) <= schema["maxItems"]:
            return f"{path} has the wrong number of items, {len(value)}"
        parts = [(item, schema["items"], f"an item of {path}") for item in value]
    return next(filter(None, (schema_fault(*part) for part in parts)), None)
