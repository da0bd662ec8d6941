"""A rank other than 0, as a program. It has no scheduler: it is sent the step buffers."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from playhead.adapters.sharding import shard_adapter
from playhead.backends.contract import Layout, Program
from playhead.errors import PlayheadError
from playhead.runtime.parallel.group import make_group
from playhead.runtime.parallel.handshake import Place, Purpose, join
from playhead.runtime.parallel.identity import identity
from playhead.runtime.parallel.mirror import apply_step, unpack_adapter
from playhead.runtime.parallel.processes import FollowerConfig
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend, usable_memory
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import lay_out
from playhead.runtime.runner import play
from playhead.settings import Settings
from playhead.step import Capacity

log = logging.getLogger(__name__)


class Follower:
    """Loads one rank's share of the model, then does what rank 0's `Mirror` tells it."""

    def __init__(self, orders: FollowerConfig) -> None:
        self._orders = orders
        self._channels = {
            purpose: join(orders.host, orders.port, Place(purpose, orders.rank), orders.secret)
            for purpose in Purpose
        }
        self._steps = self._channels[Purpose.STEPS]
        self._adapters = self._channels[Purpose.ADAPTERS]
        self._prepared: dict[int, object] = {}
        self._recorded: tuple[Program, Layout] | None = None
        _in_background(self._take_adapters)

    def run(self) -> None:
        try:
            settings = self._start()
        except PlayheadError as error:
            self._steps.send({"error": str(error)})
            raise
        assert self._recorded
        program = self._recorded[0]
        recordings = [program.body, program.head, *program.drafting]
        while True:
            match self._steps.receive():
                case {"play": int(index)}, _:
                    play(recordings[index], settings.disable_cuda_graph)
                case {"edits": edits, "sparse": sparse}, arrays:
                    apply_step(program.buffers, edits, sparse, arrays)
                    program.link.send()
                case {"blocks": "copy"}, [pairs]:
                    program.blocks.copy(*pairs.tolist())
                case {"blocks": "read"}, [blocks]:
                    self._adapters.send({}, [program.blocks.read(blocks.tolist())()])
                case {"blocks": "write"}, [blocks, contents]:
                    program.blocks.write(blocks.tolist(), contents)
                case {"slot": int(slot), "adapter": number}, _:
                    program.adapters.set(slot, None if number is None else self._prepared[number])
                case {"forget": int(number)}, _:
                    self._prepared.pop(number, None)
                case _:
                    return

    def _start(self) -> Settings:
        orders, steps, host = self._orders, self._steps, read_host()
        given, _ = steps.receive()
        settings = replace(Settings(**given["settings"]), threads=orders.threads)
        backend = choose_backend(settings, host)
        memory = usable_memory(backend.open(), settings, host)
        configured = configure_model(orders.model, settings, runs_tower=False)
        configured = replace(configured, rank=orders.rank)
        weights = configured.open_weights()
        model = configured.bind(weights)
        steps.send({"memory": memory, "identity": identity(configured, backend)})

        given, _ = steps.receive()
        collectives = [self._channels[Purpose.COLLECTIVES]]
        group = make_group(backend, orders.rank, settings, collectives)
        sizes = {
            name: tuple(v) if isinstance(v, list) else v for name, v in given["capacity"].items()
        }
        capacity = Capacity(**sizes)  # type: ignore[arg-type]
        layout, _ = lay_out(model, capacity, replace(settings, dtype=given["dtype"]), backend)
        assert layout.capacity == capacity, "every rank's share has the same shapes"
        program = backend.record(layout, weights.read, group.exchange)
        steps.send({"weights": sum(map(backend.weight_bytes, layout.weights()))})
        steps.receive()  # Warming up runs collectives, so it waits until all have loaded.
        program.get_ready(False)
        self._recorded = program, layout
        steps.send({})
        return settings

    def _take_adapters(self) -> None:
        """Prepares adapters beside the steps, and notices at any time that rank 0 has gone."""
        while (received := self._adapters.receive())[0]:
            assert self._recorded
            (program, layout), number = self._recorded, received[0]["number"]
            own = shard_adapter(unpack_adapter(*received), layout.ops, self._orders.rank)
            self._prepared[number] = prepared = program.adapters.prepare(own)
            self._adapters.send({"size": program.adapters.size(prepared)})


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=_exit_after, args=(work,), daemon=True).start()


def _exit_after(work: Callable[[], object]) -> NoReturn:
    """Runs `work`, then exits at once, since the main thread may be inside a collective."""
    try:
        work()
    except (PlayheadError, ConnectionError, TimeoutError) as error:
        log.error("%s", error)
    except Exception:
        log.exception("it has failed")
    else:
        os._exit(0)
    os._exit(1)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    told = FollowerConfig(**json.loads(sys.stdin.readline()))
    logging.basicConfig(format=f"%(levelname)s rank {told.rank}: %(message)s")
    _in_background(sys.stdin.read)
    _exit_after(lambda: Follower(told).run())


if __name__ == "__main__":
    main()
