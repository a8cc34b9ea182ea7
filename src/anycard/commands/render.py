"""`anycard render kubernetes [PROFILE]` and `anycard render haproxy HOST:PORT…`"""

import argparse
import os

from anycard.build.images.recipe import PLATFORMS
from anycard.importing import secrets
from anycard.process import say
from anycard.profile import profiles
from anycard.serve import source
from anycard.serve.deploy import haproxy, kubernetes, pod_memory
from anycard.serve.servers import records
from anycard.serve.up import sizing


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    kinds = parser.add_subparsers(dest="kind", metavar="KIND", required=True)
    add = kinds.add_parser(
        "kubernetes", aliases=["k8s"], help="print Kubernetes manifests for a profile"
    ).add_argument
    add(
        "profile",
        nargs="?",
        help="a profile's name or YAML file, or a GGUF quant on the hub "
        f"(default: $PROFILE, else {profiles.DEFAULT})",
    )
    add(
        "--target",
        type=str.lower,
        choices=PLATFORMS,
        help="the kind of image that the pods run (default: the profile's, else cpu)",
    )
    add("--image", help="the image's name in your registry (default: anycard:TARGET)")
    add("--name", help="the name of the Kubernetes objects (default: anycard-PROFILE)")
    add("--namespace", help="the namespace of the objects (default: none is set)")
    add("--replicas", type=_count, default=1, help="the number of servers (default: %(default)s)")
    add(
        "--storage",
        default="100Gi",
        help="the size of each replica's volume for models (default: %(default)s)",
    )
    add(
        "--memory",
        help="the RAM that each pod requests, as in 48Gi "
        "(default: what the profile's host-experts takes, else none)",
    )
    add(
        "--group",
        type=_count,
        action="append",
        default=[],
        metavar="GID",
        help="the id of a group that owns /dev/dri on the nodes; repeat it for several",
    )
    add(
        "--runtime-class",
        metavar="NAME",
        help="the pods' RuntimeClass, or `none` (default: nvidia for NVIDIA cards, else none)",
    )
    add = kinds.add_parser(
        "haproxy", help="print an HAProxy config that puts several servers behind one address"
    ).add_argument
    add("replicas", nargs="+", metavar="HOST:PORT", help="the address of each server")
    add(
        "--bind",
        default="127.0.0.1:8080",
        metavar="HOST:PORT",
        help="the address that the proxy listens on (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    is_proxy = args.kind == "haproxy"
    print(haproxy.render(args.replicas, args.bind) if is_proxy else _manifests(args), end="")
    return 0


def _manifests(args: argparse.Namespace) -> str:
    named = args.profile or os.environ.get("PROFILE") or profiles.DEFAULT
    written_for = source.load(named, "cpu").target
    target = args.target or written_for or "cpu"
    if written_for not in (None, PLATFORMS[target]):
        say(f"warning: this profile was written for {written_for}, and these are for {target}")
    profile = source.load(named, PLATFORMS[target])
    for name in secrets.variables_of(profile):
        say(f"{name} is left out: it holds a secret, so the pods read it from their Secret")
    for name in secrets.options_of(profile):
        say(f"{name} holds a secret, so the pods read the whole profile from their Secret")
    name = args.name or f"anycard-{records.name_for(source.short_name(named))}"[:52].rstrip("-")
    image = args.image or f"anycard:{target}"
    usual_class = "nvidia" if PLATFORMS[target] == "cuda" else "none"
    runtime_class = (usual_class if args.runtime_class is None else args.runtime_class).lower()
    choices = kubernetes.Choices(
        name=name,
        target=target,
        image=image,
        namespace=args.namespace,
        replicas=args.replicas,
        storage=args.storage,
        groups=tuple(args.group),
        runtime_class=None if runtime_class in ("none", "") else runtime_class,
        memory=pod_memory.request(profile, PLATFORMS[target])
        if args.memory is None
        else args.memory,
    )
    text = kubernetes.render(profile, choices)
    if PLATFORMS[target] == "xpu" and sizing.ranks(profile.args) > 1:
        say(
            "warning: several Arc cards may need SYS_PTRACE and hostIPC, which the restricted Pod "
            "Security Standard forbids. If the cards do not connect, add both to the StatefulSet."
        )
    if not kubernetes.names_its_registry(image):
        say(
            f"warning: {image} names no registry, so a node may not find it. "
            f"Push the image, and pass --image HOST/anycard:{target}."
        )
    return text


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)
