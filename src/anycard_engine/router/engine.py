"""One model's engine under the router, from its start until none of its processes is left."""

import asyncio
import os
import shutil
import time
import uuid
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp

from anycard.errors import AnycardError
from anycard.process import say
from anycard.profile.options import Value
from anycard.serve import limits
from anycard.serve.router.layouts import SLEEP_ROUTE, WAKE_ROUTE, Layout
from anycard.serve.router.offer import Model
from anycard.serve.supervisor import ending
from anycard.serve.supervisor.engine_process import HEARTBEAT
from anycard_engine.launch.launcher import Launcher, Process
from anycard_engine.router.engine_log import EngineLog

SOCKET = "api"
POLL_S = 0.02
START_SILENCE_S = 1200  # A healthy start can take an hour, but its log is never still so long.
HEALTH_S = 10
SLEEP_S = 120
BROKEN = (aiohttp.ClientError, OSError)  # What a request raises when the engine has gone.


@dataclass(frozen=True)
class Host:
    """What all of a router's engines share."""

    launcher: Launcher
    env: Mapping[str, str]
    sockets: Path  # A folder that only this user may open.
    shows_logs: bool


class Engine:
    def __init__(self, host: Host, model: Model, layout: Layout) -> None:
        self.layout, self._host, self._model = layout, host, model
        self.context: int | None = None
        self.requests = 0
        # vLLM leaves a dozen sockets and files in TMPDIR at each start, so each engine has its own.
        self._folder = host.sockets / uuid.uuid4().hex[:8]
        self._socket = self._folder / SOCKET
        self._process: Process | None = None
        # A new connection is cheap here, and one that is reused can be closed under a request.
        connector = aiohttp.UnixConnector(str(self._socket), limit=0, force_close=True)
        self._http = aiohttp.ClientSession(
            "http://engine",
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None),
            skip_auto_headers=["Accept-Encoding"],
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def request(
        self, method: str, path: str, **options: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """It raises one of BROKEN if the engine has gone."""
        if self._http.closed:
            raise ConnectionError
        return self._http.request(method, path, allow_redirects=False, **options)  # type: ignore[no-any-return]

    async def start(self) -> None:
        """Return once it serves, or raise the reason why not. Either way, call `stop` later."""
        self._folder.mkdir()
        self._log = EngineLog(self._model.name, self._host.shows_logs)
        self._beats, self._beats_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        env = {**self._host.env, **self.layout.profile.env, "TMPDIR": str(self._folder)}
        env[HEARTBEAT] = f"/proc/{os.getpid()}/fd/{self._beats_in}"
        try:
            self._process = await self._host.launcher.start(
                self._arguments(), env, self._log.write_end
            )
        except BaseException:
            self._close_heartbeat()
            raise
        finally:
            os.close(self._log.write_end)
        self.ended = asyncio.create_task(self._process.wait())
        self.ended.add_done_callback(lambda _: self._close_heartbeat())
        while not await self._answers():
            if self.ended.done():
                raise await self.diagnosis()
            if time.monotonic() - self._log.written_at > START_SILENCE_S:
                cause = f"its log has been still for {START_SILENCE_S} s"
                raise AnycardError(cause, "`anycard router --verbose` shows where it stops.")
            await asyncio.wait([self.ended], timeout=POLL_S)
        self._watching = asyncio.create_task(self._watch(limits.read(env).hang_s))

    def _arguments(self) -> list[str]:
        profile = self.layout.profile
        ours: dict[str, Value] = {
            "uds": str(self._socket),
            "served-model-name": (self._model.name,),
            "disable-uvicorn-access-log": True,  # The router logs each request itself.
        }
        if self.layout.can_sleep:
            ours["enable-sleep-mode"] = True
        return replace(profile, args=profile.args | ours).serve_arguments()

    async def _answers(self) -> bool:
        with suppress(*BROKEN):
            async with asyncio.timeout(HEALTH_S), self.request("GET", "/v1/models") as reply:
                if reply.ok:
                    self.context = (await reply.json())["data"][0].get("max_model_len")
                    return True
        return False

    async def _watch(self, hang_s: int) -> None:
        """The API server kills a hung engine core itself. We kill an API server that hangs.

        We count ticks, since a clock would also count the time that a machine is suspended.
        """
        silent = 0
        while not self.ended.done():
            try:
                os.read(self._beats, 1 << 16)
                silent = 0
            except BlockingIOError:
                silent += 1
            if silent > 2 * hang_s:
                say(f"{self._model.name} has been silent for {silent} s, so it is killed")
                await self._end()
            await asyncio.wait([self.ended], timeout=1)

    def _close_heartbeat(self) -> None:
        os.close(self._beats)
        os.close(self._beats_in)

    async def is_well(self) -> bool:
        try:
            async with asyncio.timeout(HEALTH_S), self.request("GET", "/health") as reply:
                return bool(reply.ok)
        except TimeoutError:
            return True  # It may only be busy. If it hangs, its heartbeat shows that.
        except BROKEN:
            return False

    async def sleep(self) -> bool:
        return await self._command(SLEEP_ROUTE)

    async def wake(self) -> bool:
        """False unless it also gives the output that it gave before it slept."""
        return await self._command(WAKE_ROUTE)

    async def _command(self, route: str) -> bool:
        with suppress(*BROKEN):
            async with asyncio.timeout(SLEEP_S), self.request("POST", route) as reply:
                return bool(reply.ok)
        return False

    async def diagnosis(self) -> AnycardError:
        """Why it ended. Its workers are ended first, since the log is whole only then."""
        await self._end()
        return await asyncio.to_thread(self._log.diagnosis, self.ended.result())

    async def stop(self) -> None:
        await self._end()
        shutil.rmtree(self._folder, ignore_errors=True)
        await self._http.close()

    async def _end(self) -> None:
        if self._process is None:
            return
        if not self.ended.done():
            await asyncio.to_thread(ending.end, [self._process.pid])
        await asyncio.shield(self.ended)
        await asyncio.to_thread(ending.end_session, self._process.pid)
