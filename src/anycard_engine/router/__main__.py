"""`python -m anycard_engine.router DESCRIPTOR`, which `anycard router` becomes."""

import asyncio
import logging
import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from anycard.errors import AnycardError
from anycard.process import say
from anycard.secrets import credentials
from anycard.serve import limits
from anycard.serve.router import handover, layouts
from anycard.serve.router.handover import Handover
from anycard.serve.router.offer import Offer
from anycard.serve.servers import records
from anycard.serve.supervisor import ending, output
from anycard.serve.supervisor.restarts import Address
from anycard_engine.launch.launcher import Launcher
from anycard_engine.middleware import access_log, connections
from anycard_engine.middleware.in_flight import InFlight
from anycard_engine.router import app, metrics, scratch
from anycard_engine.router.engine import Engine, Host
from anycard_engine.router.failures import Failure
from anycard_engine.router.pool import Pool
from anycard_engine.router.server import Server
from anycard_engine.router.upstream import Upstream


async def serve(given: Handover, launcher: Launcher, sockets: Path, shows_logs: bool) -> None:
    settings, machine = given.settings, given.machine
    env = {name: value for name, value in os.environ.items() if name not in layouts.NOT_INHERITED}
    host = Host(launcher, env | {layouts.ROUTED: "1"}, sockets, shows_logs)
    plan = partial(layouts.plan, machine=machine, is_alone=len(given.models) == 1)
    pool = Pool(settings, machine, plan, partial(Engine, host))
    upstream, in_flight = Upstream(Offer(given.models), pool), InFlight(limits.QUEUE)
    is_prepared = False

    async def prepare() -> None:
        nonlocal is_prepared
        await asyncio.gather(host.launcher.prepare({**host.env, **machine.mask([0])}), judge())
        is_prepared = True
        metrics.HEALTHY.set(1)
        url, count = Address(settings.host, settings.port).url, len(await upstream.slots())
        say(f"the router is ready at {url}, with {count} model{'' if count == 1 else 's'}")

    async def judge() -> None:
        """Whoever names a model that cannot run learns so now, and not from a client."""
        for model in given.models:
            with suppress(Failure):  # The pool has logged it.
                await pool.plan(pool.slot(model))

    async def is_well() -> bool:
        return is_prepared and not in_flight.is_closed

    keys = [key for key in [os.environ.get(credentials.KEY)] if key]
    access_log.install(keys)
    server = Server(app.build(upstream, in_flight, keys, settings.origins, is_well), shows_logs)
    tasks = [asyncio.create_task(prepare()), asyncio.create_task(pool.unload_idle())]
    try:
        with socket.socket(fileno=given.listener) as listener:
            listener.set_inheritable(False)
            await server.run_until_stopped(listener, in_flight, settings.drain_s)
    finally:
        for task in tasks:
            task.cancel()
        await pool.close()
        await host.launcher.close()
        ending.remove_openmp_files()


def main(given: Handover, launcher: Launcher) -> None:
    # A terminal gets our own few lines. Anything else is a log, and programs read all of it.
    shows_logs = given.settings.is_verbose or not sys.stderr.isatty()
    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", level=logging.INFO)
    connections.raise_descriptor_limit()
    try:
        with output.relayed(os.environ), scratch.folder() as sockets:
            uvloop.run(serve(given, launcher, sockets, shows_logs))
    except AnycardError as error:
        say(str(error))
        sys.exit(2)
    finally:
        if given.record:
            with suppress(OSError):
                records.forget(given.record)


if __name__ == "__main__":
    main(handover.receive(int(sys.argv[1])), Launcher())
