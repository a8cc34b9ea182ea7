"""Finds and reads profiles: a model, and how to serve it."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from anycard.errors import AnycardError, suggest
from anycard.hardware import catalog
from anycard.profile import exposure, options, yaml_nodes
from anycard.profile.yaml_nodes import error_at
from anycard.resources import CONFIGS

DEFAULT = "smollm2-360m"
TARGETS = ("cpu", "xpu", "rocm", "cuda")
EVIDENCE = ("served", "rehearsed", "predicted")
KEYS = ("model", "revision", "target", "cards", "evidence", "args", "env", "targets")
SUFFIXES = (".yaml", ".yml")
ENV_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
MODEL_VARIABLES = ("HF_", "OLLAMA_MODELS")  # How the variables start that say where a model is.


@dataclass(frozen=True)
class Profile:
    """A profile as it applies to one target."""

    model: str
    revision: str | None
    args: dict[str, options.Value]
    env: dict[str, str]
    target: str | None = None  # The image that it was written for.
    cards: tuple[str, ...] = ()  # The cards that it was written for.
    evidence: str | None = None  # How far it was tested on them: one of EVIDENCE.

    @property
    def model_variables(self) -> dict[str, str]:
        return {name: text for name, text in self.env.items() if name.startswith(MODEL_VARIABLES)}

    def text(self, option: str) -> str | None:
        value = self.args.get(option)
        return value if isinstance(value, str) else None

    def with_args(self, **args: str) -> "Profile":
        return replace(self, args=self.args | args)

    def serve_arguments(self) -> list[str]:
        args = ({"revision": self.revision} if self.revision else {}) | self.args
        words = [word for option in args.items() for word in options.command_line(*option)]
        return ["serve", self.model, *words]


def available() -> dict[str, Path]:
    """The profiles by name. Those in $ANYCARD_PROFILES win over the built-in ones."""
    folders = [CONFIGS / "models"]
    if users_own := os.environ.get("ANYCARD_PROFILES"):
        folders.append(Path(users_own))
    return {
        _normalized(path.stem): path
        for folder in folders
        for path in sorted(folder.glob("*"))
        if path.suffix.lower() in SUFFIXES
    }


def find(name: str) -> Path:
    path = Path(name)
    if path.exists() and not path.is_dir():
        return path
    by_name = available()
    wanted = _normalized(path.stem if path.suffix.lower() in SUFFIXES else path.name)
    if path.parent in (Path(), Path("configs/models")) and wanted in by_name:
        return by_name[wanted]
    fix = suggest(wanted, by_name, f"Name a YAML file, or one of: {', '.join(by_name)}.")
    raise AnycardError(f"there is no profile '{name}'", fix)


def unless_a_model(name: str) -> Path | None:
    """The file of the profile `name`, or None if it names a model. A folder of that name wins."""
    if Path(name).suffix.lower() in SUFFIXES and not Path(name).is_dir():
        return find(name)
    is_known = name.lower().replace("_", "-") in available()
    return find(name) if is_known and not Path(name).exists() else None


def load(path: Path, target: str) -> Profile:
    """Check the whole file, then return it with `target`'s settings laid over the rest."""
    root = yaml_nodes.read(path)
    top = _fields(root, "a profile", KEYS)
    model = yaml_nodes.text(top["model"], "'model'").strip() if "model" in top else ""
    if not model or model.startswith("-"):
        raise error_at(top.get("model", root), "no model is named", "Add `model: org/name`.")
    if isinstance(top.get("target"), yaml.MappingNode):
        raise error_at(top["target"], "'target' names one image", "Did you mean 'targets'?")
    args, env = _settings(top)
    if "targets" in top:
        for name, node in _fields(top["targets"], "`targets`", TARGETS).items():
            target_args, target_env = _settings(_fields(node, "a target", ("args", "env")))
            if name == target:
                args, env = args | target_args, env | target_env
    return Profile(
        model=os.path.expanduser(model),  # noqa: PTH111 (Path would drop a leading "./")
        revision=yaml_nodes.text(top["revision"], "'revision'") if "revision" in top else None,
        args={name: value for name, value in args.items() if value is not None},
        env={name: value for name, value in env.items() if value is not None},
        target=_one_of(top.get("target"), "target", TARGETS),
        cards=_cards(top["cards"]) if "cards" in top else (),
        evidence=_one_of(top.get("evidence"), "evidence", EVIDENCE),
    )


def targets_of(path: Path) -> tuple[str, ...]:
    """The targets that a profile is for. One with neither `target` nor `cards` is for them all."""
    profile = load(path, "cpu")
    top = _fields(yaml_nodes.read(path), "a profile", KEYS)
    named = {profile.target, *(catalog.gpu_named(card).arch.target for card in profile.cards)}
    if named == {None}:  # `targets` alone adds settings for some, and rules none out.
        return TARGETS
    if "targets" in top:
        named.update(yaml_nodes.entries(top["targets"], "`targets`", _normalized))
    return tuple(target for target in TARGETS if target in named)


def _one_of(node: yaml.Node | None, key: str, choices: Collection[str]) -> str | None:
    if node is None:
        return None
    value = yaml_nodes.text(node, f"'{key}'").strip().lower()
    if value not in choices:
        raise error_at(node, f"'{key}' cannot be '{value}'", f"Use one of: {', '.join(choices)}.")
    return value


def _cards(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    names = [yaml_nodes.text(item, "'cards'") for item in items]
    try:
        return tuple(catalog.gpu_named(name).id for name in names)
    except AnycardError as error:
        raise error_at(node, error.cause, error.fix) from None


def _normalized(name: str) -> str:
    return name.lower().replace("_", "-")


def _fields(node: yaml.Node, what: str, allowed: Collection[str]) -> dict[str, yaml.Node]:
    entries = yaml_nodes.entries(node, what, _normalized)
    for name, (key, _) in entries.items():
        if name not in allowed:
            fix = suggest(name, allowed, f"It takes: {', '.join(allowed)}.")
            raise error_at(key, f"{what} has no key '{name}'", fix)
    return {name: value for name, (_, value) in entries.items() if not yaml_nodes.is_null(value)}


def _settings(
    fields: dict[str, yaml.Node],
) -> tuple[dict[str, options.Value | None], dict[str, str | None]]:
    args: dict[str, options.Value | None] = {}
    env: dict[str, str | None] = {}
    if "args" in fields:
        for key, node in yaml_nodes.entries(fields["args"], "`args`", options.normalize).values():
            name, value = options.read(key, node)
            if name in args:
                raise error_at(key, f"'{name}' is set both on and off", "Keep one of them.")
            args[name] = value
    if "env" in fields:
        for name, (key, node) in yaml_nodes.entries(fields["env"], "`env`", _variable).items():
            if not re.fullmatch(ENV_NAME, name):
                raise error_at(key, "this is not a variable's name", "Write `NAME: value`.")
            if name in exposure.FROM_THE_STARTER:
                raise error_at(
                    key, f"a profile cannot set {name}", "Whoever starts the container does."
                )
            env[name] = _env_value(name, node)
    return args, env


def _variable(name: str) -> str:
    """Case matters in the environment, but vLLM's and the hub's names are all in capitals."""
    capitals = name.upper().replace("-", "_")
    return capitals if capitals.startswith(("VLLM_", "HF_")) else name


def _env_value(name: str, node: yaml.Node) -> str | None:
    if yaml_nodes.is_null(node):
        return None
    value = yaml_nodes.text(node, name)
    if node.tag.endswith(":bool") and value.lower() in ("true", "false"):
        return "1" if value.lower() == "true" else "0"  # vLLM reads most switches with int().
    return value
