"""The functions that patches/server-gate.patch makes vLLM's launcher call."""

import os
from argparse import Namespace
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from vllm import envs
from vllm.entrypoints.launchers import launcher

from anycard.errors import AnycardError
from anycard.profile import exposure
from anycard.serve import limits
from anycard_engine.middleware import access_log, connections, listener, sleep
from anycard_engine.middleware.gate import Gate
from anycard_engine.middleware.in_flight import InFlight


def keys_of(args: Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


def settle(args: Namespace) -> None:
    """Check the options and fill in our defaults, before the port is bound.

    vLLM listens on every address by default. Without a key, we listen on loopback.
    """
    limits.read(os.environ)  # It raises if one of the variables is unusable.
    connections.raise_descriptor_limit()
    if args.max_num_queued_reqs is None:
        args.max_num_queued_reqs = max(limits.QUEUE, 2 * (args.max_num_seqs or 0))
    if envs.VLLM_USE_RUST_FRONTEND:
        raise AnycardError(
            "the Rust frontend would bypass anycard's key check", "Unset VLLM_USE_RUST_FRONTEND."
        )
    if args.api_key and not all(args.api_key):
        raise AnycardError("--api-key is empty", "Drop it, and set VLLM_API_KEY.")
    if args.uds or keys_of(args):
        return
    if not args.host and not exposure.has_consent() and exposure.is_open("0.0.0.0"):
        args.host = "127.0.0.1"
    exposure.require_safe(args.host or "0.0.0.0")


def require_no_key(args: Namespace) -> None:
    """Refuse a key with --grpc, whose server would not check it."""
    if keys_of(args):
        raise AnycardError("vLLM's gRPC server checks no key", "Drop --grpc, or the key.")
    settle(args)


def guard(app: Any, args: Namespace) -> None:
    """Put the gate around vLLM's finished application, outside all other middleware.

    Our own routes are added to `app` here, and our own middleware is wrapped around `stack`.
    """
    if sleep.is_wanted(args):
        sleep.add_routes(app)
    queue = getattr(args, "max_num_queued_reqs", None)
    app.state.traffic = InFlight(limits.QUEUE if queue is None else queue)
    stack = app.middleware_stack or app.build_middleware_stack()
    keys = keys_of(args)
    if args.allowed_origins:
        with_cors = partial(
            CORSMiddleware,
            allow_origins=args.allowed_origins,
            allow_credentials=args.allow_credentials,
            expose_headers=("Retry-After", "WWW-Authenticate"),
        )
        app.middleware_stack = Gate(
            stack, app.state, keys, takes_browsers=True, with_cors=with_cors
        )
    else:
        app.middleware_stack = Gate(stack, app.state, keys, takes_browsers=False)
    access_log.install(keys)
    launcher.NoSignalServer = listener.Server  # vLLM makes its server next, by this name.
