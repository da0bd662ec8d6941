"""A front end with no HTTP, in a process of its own. It imports nothing of the core."""

import asyncio
import gc
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, closing

from playhead.frontend.dispatcher import Dispatcher
from playhead.frontend.frontend import Frontend
from playhead.frontend.workers import Workers
from playhead.server.frontends.channel import Channel
from playhead.server.frontends.remote import RemoteCore
from playhead.server.frontends.session import Session
from playhead.server.frontends.texts import Unpacker, pack
from playhead.server.http.tenancy import Tenancy


class FrontEndProcess:
    """What a test may ask of that process, through the channel."""

    def __init__(self, channel):
        self._channel = channel

    async def start(self, info, text):
        self._texts = Unpacker(text, info.settings)
        self._core = RemoteCore(self._channel, info, self._texts.base)
        self._frontend = Frontend(self._core, Dispatcher(self._core))

    def receive(self, report):
        self._frontend.dispatcher.receive(report)

    async def assign(self, name, packed):
        self._core.registry.assign(name, packed and self._texts.unpack_adapter(packed))

    async def prepare(self, prompts, params, adapter=None):
        self._start = await self._frontend.prepare(
            prompts, params, False, adapter=adapter, budget=None
        )

    async def finish(self):
        """Runs the job that was last prepared, and returns its completions."""
        start, self._start = self._start, None
        with start() as stream:
            return stream.job.completions([output async for output in stream])

    async def collect_garbage(self):
        gc.collect()

    async def modules(self):
        return list(sys.modules)


@asynccontextmanager
async def front_end_process(core, root):
    """Yields the channel to a new front end of `core`. `root` is the repository's."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", f"from {__name__} import main; main()"]
    with theirs:
        child = subprocess.Popen(command, stdin=theirs, cwd=root)
    channel = Channel(ours, owns_handles=True)

    def send(report):
        channel.tell(FrontEndProcess.receive, report)

    with (
        child,
        closing(Session(core, None, Tenancy(), Workers(), send)) as session,
    ):
        await channel.open(session)
        try:
            await channel.ask(FrontEndProcess.start, core.info, pack(core.served_model))
            yield channel
        finally:
            channel.close()
            await channel.closed.wait()


def main():
    async def run():
        channel = Channel(socket.socket(fileno=sys.stdin.fileno()))
        await channel.open(FrontEndProcess(channel))
        await channel.closed.wait()

    asyncio.run(run())
