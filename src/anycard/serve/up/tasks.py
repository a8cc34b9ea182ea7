"""The tasks that a checkpoint and its options promise, which the smoke test then expects."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from anycard.check import purpose, verdict
from anycard.checkpoint.reader import Checkpoint
from anycard.profile.options import Value

MAX_TEMPLATE_BYTES = 1 << 20


def promised(checkpoint: Checkpoint, args: Mapping[str, Value]) -> list[str]:
    """Empty for a pooling model, because only its server's routes tell which kind it is."""
    config = verdict.config_of(checkpoint, args)
    used_for = purpose.of(config, args)
    if used_for != "text":
        return ["transcription"] if used_for == "transcription" else []
    # Mistral's tokenizer formats a chat by itself.
    if not (template(checkpoint, args) or "tekken.json" in checkpoint.files):
        return ["completions"]
    has_vision = "vision_config" in config.whole and not args.get("language-model-only")
    wanted = {
        "completions": True,
        "chat": True,
        "tools": args.get("tool-call-parser") and args.get("enable-auto-tool-choice"),
        "reasoning": args.get("reasoning-parser"),
        "images": has_vision and not _limits_images(args),
    }
    return [task for task, is_promised in wanted.items() if is_promised]


def template(checkpoint: Checkpoint, args: Mapping[str, Value]) -> str:
    """The chat template in use. --chat-template is a file's path, or the template itself."""
    given = args.get("chat-template")
    if not given:
        return checkpoint.chat_template or ""
    with suppress(OSError, ValueError):
        if (file := Path(str(given)).expanduser()).is_file():
            with file.open(encoding="utf-8", errors="replace") as opened:
                return opened.read(MAX_TEMPLATE_BYTES)
    return str(given)


def _limits_images(args: Mapping[str, Value]) -> bool:
    """A limit may be zero. Under any limit, images are judged only if the server takes one."""
    limits = {name: value for name, value in args.items() if name.startswith("limit-mm-per-prompt")}
    return "image" in json.dumps(limits)
