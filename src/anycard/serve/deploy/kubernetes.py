"""Manifests that serve a profile on a cluster."""

import hashlib
import math
import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import yaml

from anycard.build.images.recipe import PLATFORMS
from anycard.check.settings import whole
from anycard.checkpoint.gguf import naming
from anycard.errors import AnycardError
from anycard.importing import secrets
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve import limits
from anycard.serve.up import invocation

DEVICES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "xpu": "gpu.intel.com/xe"}
PARALLEL = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
USER = 10001
PORT = 8000
MODELS = "/models"
NAME = re.compile(r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?")  # A StatefulSet's may have 52 characters.
QUANTITY = re.compile(r"[1-9][0-9]{0,8}[MGT]i?")
PROFILE_KEY = "profile.yaml"
_SECRET_FILES = tuple(
    map(credentials.file_variable, credentials.NAMES)
)  # The pod sets these itself.


@dataclass(frozen=True)
class Choices:
    name: str
    target: str  # An image's name.
    image: str
    namespace: str | None
    replicas: int
    storage: str
    groups: tuple[int, ...] = ()
    runtime_class: str | None = None
    memory: str | None = None  # What each pod requests of its node's RAM.


def render(profile: Profile, choices: Choices) -> str:
    _require_usable(profile, choices)
    name, labels = choices.name, _labels(choices.name)
    public, _ = secrets.left_out_of(profile)
    args = {n: value for n, value in public.args.items() if n not in invocation.SETTLED_OPTIONS}
    env = {n: value for n, value in public.env.items() if n not in _SECRET_FILES}
    text = invocation.profile_text(replace(public, args=args, env=env), PLATFORMS[choices.target])
    # A change to the profile alone would not restart the pods.
    digest = {"anycard/profile": hashlib.sha256(text.encode()).hexdigest()[:16]}
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": choices.storage}},
    }
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    servers = {
        "serviceName": name,
        "replicas": choices.replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels, "annotations": digest},
            "spec": _pod(profile, choices),
        },
        "volumeClaimTemplates": [{"metadata": {"name": "models"}, "spec": claim}],
    }
    objects = [
        _object("v1", "Service", choices, spec={"selector": labels, "ports": ports}),
        _object("apps/v1", "StatefulSet", choices, spec=servers),
    ]
    keys = [*map(str.lower, credentials.NAMES), *_secret_variables(profile)]
    if is_secret(profile):
        keys.append(PROFILE_KEY)
    else:
        objects.insert(0, _object("v1", "ConfigMap", choices, data={PROFILE_KEY: text}))
    inside = f" --namespace {choices.namespace}" if choices.namespace else ""
    optional = "" if "HF_TOKEN" in profile.env else "; hf_token is optional"
    files = " ".join(f"--from-file={key}=FILE" for key in keys)
    return (
        f"# Made by `anycard render kubernetes`. First make the secret{optional}:\n"
        f"#   kubectl create secret generic {name}{inside} {files}\n"
    ) + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def is_secret(profile: Profile) -> bool:
    """An option cannot refer to a Secret, so a profile with a secret in one goes there whole."""
    return bool(secrets.options_of(profile))


def _secret_variables(profile: Profile) -> list[str]:
    """Those that come from the Secret as variables. Our own two come from it as files."""
    if is_secret(profile):
        return []
    return [name for name in secrets.variables_of(profile) if name not in credentials.NAMES]


def names_its_registry(image: str) -> bool:
    """By the rule of container engines: a first part with a dot or a port, or localhost."""
    host, slash, _ = image.partition("/")
    return bool(slash) and (host == "localhost" or "." in host or ":" in host)


def _require_usable(profile: Profile, choices: Choices) -> None:
    for option, value in (
        ("--name", choices.name),
        ("--namespace", choices.namespace),
        ("--runtime-class", choices.runtime_class),
    ):
        if value is not None and not NAME.fullmatch(value):
            fix = f"Set {option} to at most 52 lower-case letters, digits and dashes."
            raise AnycardError(f"Kubernetes takes no name such as '{value}'", fix)
    if not QUANTITY.fullmatch(choices.storage):
        raise AnycardError(f"--storage cannot be '{choices.storage}'", "Write it as in 200Gi.")
    if choices.memory is not None and not QUANTITY.fullmatch(choices.memory):
        raise AnycardError(f"--memory cannot be '{choices.memory}'", "Write it as in 48Gi.")
    if len(choices.image.split()) != 1:
        raise AnycardError("--image is not an image's name", "Write it as in HOST/anycard:rocm.")
    if (whole(profile.args, "nnodes") or 1) > 1:
        raise AnycardError("these manifests keep a model on one node", "Drop nnodes.")
    for option in ("uds", "grpc", "ssl-certfile"):
        if profile.args.get(option):
            raise AnycardError(f"the probes need plain HTTP, which {option} rules out", "Drop it.")
    if is_secret(profile):
        given = profile.args.keys() | profile.env.keys()
        for setting in given & {"device-ids", "download-dir", *_SECRET_FILES}:
            raise AnycardError(f"{setting} describes this machine, and not a pod", "Drop it.")
    is_here = profile.model.startswith(("/", ".")) or naming.is_local(profile.model)
    if is_here and not PurePosixPath(profile.model).is_relative_to(MODELS):
        raise AnycardError(
            f"a pod has no {'GGUF model' if naming.is_evident(profile.model) else 'folder'} "
            f"{profile.model}",
            f"Name a model on the hub, or a path under {MODELS} that you fill yourself.",
        )


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "anycard", "app.kubernetes.io/instance": name}


def _object(version: str, kind: str, choices: Choices, **body: object) -> dict[str, Any]:
    place = {"namespace": choices.namespace} if choices.namespace else {}
    metadata = {"name": choices.name, **place, "labels": _labels(choices.name)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _pod(profile: Profile, choices: Choices) -> dict[str, Any]:
    identity = {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER}
    groups = {"supplementalGroups": list(choices.groups)} if choices.groups else {}
    runtime = {"runtimeClassName": choices.runtime_class} if choices.runtime_class else {}
    source: dict[str, Any] = {"configMap": {"name": choices.name}}
    if is_secret(profile):
        items = [{"key": PROFILE_KEY, "path": PROFILE_KEY}]
        source = {"secret": {"secretName": choices.name, "items": items, "defaultMode": 0o440}}
    return {
        **runtime,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A service called vllm would set VLLM_PORT.
        "shareProcessNamespace": True,  # So that the pod's first process reaps a killed engine.
        "terminationGracePeriodSeconds": limits.drain_s(profile) + 30,
        "securityContext": {
            **identity,
            **groups,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(profile, choices)],
        "volumes": [
            {"name": "profile", **source},
            {"name": "secrets", "secret": {"secretName": choices.name, "defaultMode": 0o440}},
            {"name": "cache", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}},
        ],
    }


def _container(profile: Profile, choices: Choices) -> dict[str, Any]:
    platform = PLATFORMS[choices.target]
    cards = math.prod(whole(profile.args, option) or 1 for option in PARALLEL)
    key = credentials.file_variable(credentials.KEY)
    env = {key: str(credentials.MOUNTED / credentials.KEY.lower())}
    if platform == "xpu":
        env["CCL_ZE_IPC_EXCHANGE"] = "sockets"  # As in compose/xpu.yaml.
    elif platform == "rocm":
        env["HSA_ENABLE_IPC_MODE_LEGACY"] = "0"  # As in compose/rocm.yaml.
    variables: list[dict[str, Any]] = [{"name": name, "value": text} for name, text in env.items()]
    for name in _secret_variables(profile):
        reference = {"secretKeyRef": {"name": choices.name, "key": name}}
        variables.append({"name": name, "valueFrom": reference})
    mounts = {"models": MODELS, "cache": "/cache", "tmp": "/tmp", "shm": "/dev/shm"}
    read_only = {"profile": "/profiles", "secrets": str(credentials.MOUNTED)}

    resources: dict[str, Any] = (
        {"limits": {DEVICES[platform]: cards}} if platform in DEVICES else {}
    )
    if choices.memory:
        resources["requests"] = {"memory": choices.memory}

    health = {"httpGet": {"path": "/health", "port": "http"}}

    def probe(check: dict[str, Any], period_s: int, allowed_s: int) -> dict[str, Any]:
        tries = allowed_s // period_s
        return check | {"timeoutSeconds": 10, "periodSeconds": period_s, "failureThreshold": tries}

    return {
        "name": "server",
        "image": choices.image,
        "args": ["serve", f"/profiles/{PROFILE_KEY}", "--host", "0.0.0.0", "--port", str(PORT)],
        "env": variables,
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": resources,
        "startupProbe": probe(health, 10, 6 * 3600),  # The first start downloads the model.
        "readinessProbe": probe(health, 5, 10),
        # /health is 503 while the engine sleeps, which is no reason to kill the pod. `serve` finds
        # a hung engine and restarts it, so the port stays closed only if `serve` itself is stuck.
        "livenessProbe": probe({"tcpSocket": {"port": "http"}}, 30, 1800),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            *({"name": name, "mountPath": path} for name, path in mounts.items()),
            *({"name": n, "mountPath": path, "readOnly": True} for n, path in read_only.items()),
        ],
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    # Kubernetes' parser takes more words for booleans and numbers than ours does.
    needs_quotes = re.fullmatch(r"[yn]|[0-9.eo_x+-]+|[0-9a-f]{16}", text, re.IGNORECASE)
    style = "|" if "\n" in text else '"' if needs_quotes else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)
