"""A model, as Ollama's clients expect to be told of one."""

import hashlib
import time
from pathlib import Path

from anycard.serve.router.layouts import Plan
from anycard.serve.router.settings import FOREVER_S
from anycard_engine.router import reports
from anycard_engine.router.ollama.requests import Json
from anycard_engine.router.slot import Slot

CAPABILITIES = {
    "completions": "completion",
    "tools": "tools",
    "reasoning": "thinking",
    "images": "vision",
}


def listed(slot: Slot, name: str) -> Json:
    model = slot.model
    # Clients use it only to tell models apart. A hash of the weights would take minutes.
    identity = repr((name, model.profile.model, model.modified))
    return {
        "name": name,
        "model": name,
        "modified_at": reports.timestamp(model.modified),
        "size": model.size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(slot),
    }


def running(slot: Slot, is_on_a_card: bool) -> Json:
    left_s = reports.unloads_in_s(slot)
    size = reports.memory_bytes(slot)
    return listed(slot, slot.model.name) | {
        "size": size,
        "size_vram": size if is_on_a_card else 0,
        "context_length": reports.context(slot) or 0,
        "expires_at": reports.timestamp(
            time.time() + (min(slot.keep_s, FOREVER_S) if left_s is None else left_s)
        ),
    }


def shown(slot: Slot, plan: Plan) -> Json:
    # Clients size their prompts by this, so it is the context that is served, not the model's own.
    context = reports.context(slot) or plan.longest
    counted = {"general.parameter_count": plan.parameters} if plan.parameters else {}
    return {
        "modelfile": "",
        "parameters": f"num_ctx {context}",
        "template": plan.template,
        "details": _details(slot),
        "model_info": {
            "general.architecture": plan.model_type,
            "general.basename": slot.model.name,
            **counted,
            f"{plan.model_type}.context_length": context,
        },
        "capabilities": capabilities(plan),
        "modified_at": reports.timestamp(slot.model.modified),
    }


def capabilities(plan: Plan) -> list[str]:
    if not plan.tasks:
        return ["embedding"]
    return [CAPABILITIES[task] for task in plan.tasks if task in CAPABILITIES]


def _details(slot: Slot) -> Json:
    """A list does not read every model's headers, so most of these are known only after a use."""
    plan, is_gguf = slot.plan, Path(slot.model.profile.model).is_file()
    family = plan.model_type if plan else ""
    return {
        "parent_model": "",
        "format": "gguf" if is_gguf else "safetensors",
        "family": family,
        "families": [family] if family else [],
        "parameter_size": f"{plan.parameters / 1e9:.1f}B" if plan and plan.parameters else "",
        "quantization_level": plan.quantization if plan else "",
    }
