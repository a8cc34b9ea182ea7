"""Starts one of the two engines on a checkpoint, and asks it for completions."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from anycard import http_client
from anycard.errors import AnycardError
from kit.layout import Engine, Layout
from support import servers

MODULES = {"patched": "anycard_engine", "stock": "vllm.entrypoints.cli.main"}
REQUEST_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def complete(self, prompts: Sequence[Sequence[int]], **options: object) -> list[Any]:
        body: dict[str, Any] = {"prompt": prompts, "temperature": 0, "ignore_eos": True, **options}
        choices = self._post("/v1/completions", body).json()["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def generate(
        self,
        prompts: Sequence[Mapping[str, Any]],
        sampling: Any,
        model: str | None = None,
        **_: object,
    ) -> Any:
        """What `vllm.LLM.generate` gives, so that the test suite's judge can read a server.

        The prompts are sent together and then one by one, since a lone token has its own kernels.
        """
        together = [prompt["prompt_token_ids"] for prompt in prompts]
        options = {"logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True, "model": model}
        return [
            as_request_output(choice)
            for batch in (together, *([prompt] for prompt in together))
            for choice in self.complete(batch, max_tokens=sampling.max_tokens, **options)
        ]

    def sleep_and_wake(self) -> None:
        """As the router does it: the weights go to the host's RAM, and come back."""
        self._post("/sleep?level=1")
        self._post("/wake_up")

    def _post(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        with http_client.direct(timeout_s=REQUEST_TIMEOUT_S) as http:
            reply = http.post(f"{self.url}{route}", json=body)
        if not reply.is_success:
            raise AnycardError(f"the server answered {reply.text[:300]}", f"See {self.log.name}.")
        return reply


def as_request_output(choice: Mapping[str, Any]) -> SimpleNamespace:
    prompt = [
        position and {int(token): SimpleNamespace(**found) for token, found in position.items()}
        for position in choice["prompt_logprobs"]
    ]
    pairs = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    generated = [{token: SimpleNamespace(logprob=logprob)} for token, logprob in pairs]
    return SimpleNamespace(
        prompt_token_ids=choice["prompt_token_ids"],
        prompt_logprobs=prompt,
        outputs=[SimpleNamespace(token_ids=choice["token_ids"], logprobs=generated)],
    )


@contextmanager
def serving(
    layout: Layout, engine: Engine, model: Path, flags: Sequence[str], log: Path
) -> Iterator[Server]:
    port = servers.free_port()
    address = ["--host=127.0.0.1", f"--port={port}"]
    command = [sys.executable, "-m", MODULES[engine], "serve", model, *address, *flags]
    # vLLM has its routes for sleep only in this mode.
    env = layout.environment(engine) | {"VLLM_SERVER_DEV_MODE": "1"}
    with servers.serving(command, port, log, env=env) as url:
        yield Server(url, log)
