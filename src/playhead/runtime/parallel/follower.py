"""A rank other than 0, as a program. It has no scheduler: it is sent the step buffers."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NoReturn

from playhead.adapters.sharding import shard_adapter
from playhead.backends.contract import BlockBytes, Layout, Program, StagedWeights
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.tensors import Array
from playhead.errors import ModelError, PlayheadError
from playhead.runtime.parallel.channel import Channel, Message
from playhead.runtime.parallel.group import make_group
from playhead.runtime.parallel.handshake import TO_RANK_0, Gatekeeper, Place, Purpose, join
from playhead.runtime.parallel.heartbeats import Heartbeat
from playhead.runtime.parallel.identity import identity, sample_checkpoint
from playhead.runtime.parallel.links import Links, admit_all, callers, listen, make_links, stage_of
from playhead.runtime.parallel.mirror import apply_step, unpack_adapter
from playhead.runtime.parallel.processes import FollowerConfig
from playhead.runtime.parallel.stage import as_stage
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import choose_backend, usable_memory
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import lay_out_stages
from playhead.runtime.reloading import CheckpointReader, refusing_failures
from playhead.runtime.runner import play
from playhead.settings import Settings
from playhead.step import Capacity

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1


class Follower:
    """Loads one rank's share of the model, then does what rank 0's `Mirror` tells it."""

    def __init__(self, orders: FollowerConfig) -> None:
        self._orders = orders
        self._channels = {
            purpose: join(orders.host, orders.port, Place(purpose, orders.rank), orders.secret)
            for purpose in TO_RANK_0
        }
        self._steps = self._channels[Purpose.STEPS]
        self._adapters = self._channels[Purpose.ADAPTERS]
        self._sender = ThreadPoolExecutor(1)
        self._prepared: dict[int, object] = {}
        self._staged: dict[int, StagedWeights] = {}  # Numbered as the adapters are.
        self._recorded: tuple[Program, Layout] | None = None
        _in_background(self._take_adapters)

    def run(self) -> None:
        try:
            settings = self._start()
        except PlayheadError as error:
            self._steps.send({"error": str(error)})
            raise
        try:
            self._follow(settings)
        except Exception as error:
            if isinstance(error, ConnectionError):  # So that rank 0 names the one that went first.
                time.sleep(_GRACE_SECONDS)
            with suppress(OSError):
                self._channels[Purpose.LIFE].send({"error": f"{type(error).__name__}: {error}"})
            raise

    def _follow(self, settings: Settings) -> None:
        while (received := self._steps.receive())[0]:
            message, arrays = received
            if "swap" in message:  # It may copy a whole model, so it is not timed as a step is.
                self._staged.pop(message["swap"]).swap()
                self._adapters.send({})
                continue
            with self._heartbeat.timing_step():  # Any other order may wait for a device.
                self._obey(message, arrays, settings)

    def _obey(self, message: Message, arrays: list[Array], settings: Settings) -> None:
        assert self._recorded
        program, layout = self._recorded
        match message, arrays:
            case {"play": int(index)}, _:
                recordings = [program.body]
                if layout.graph.head:  # Only the last stage draws and drafts.
                    recordings += [program.head, *program.drafting]
                if index < len(recordings):
                    play(recordings[index], settings.disable_cuda_graph)
            case {"edits": _}, _:
                apply_step(program, message, arrays)
            case {"blocks": "copy"}, [pairs]:
                program.blocks.copy(*pairs.tolist())
            case {"blocks": "read"}, [blocks]:
                self._sender.submit(self._send_blocks, program.blocks.read(blocks.tolist()))
            case {"blocks": "write"}, [blocks, contents]:
                program.blocks.write(blocks.tolist(), contents)
            case {"slot": int(slot), "adapter": number}, _:
                program.adapters.set(slot, None if number is None else self._prepared[number])
            case {"forget": int(number)}, _:
                self._prepared.pop(number, None)
                self._staged.pop(number, None)

    def _send_blocks(self, contents: Callable[[], BlockBytes]) -> None:
        self._channels[Purpose.BLOCKS].send({}, [contents()])

    def _start(self) -> Settings:
        orders, steps, host = self._orders, self._steps, read_host()
        given, _ = steps.receive()
        settings = replace(Settings(**given["settings"]), threads=orders.threads)
        backend = choose_backend(settings, host)
        memory = usable_memory(backend.open(), settings, host)
        configured = configure_model(orders.model, settings, runs_tower=False)
        configured = replace(configured, rank=orders.rank % settings.tp_size)
        weights = configured.open_weights()
        model = configured.bind(weights)
        links = self._link(settings, {"memory": memory, "identity": identity(configured, backend)})

        given, _ = steps.receive()
        exchange = None
        if links.collectives:
            exchange = make_group(backend, configured.rank, settings, links.collectives).exchange
        sizes = {
            name: tuple(v) if isinstance(v, list) else v for name, v in given["capacity"].items()
        }
        capacity = Capacity(**sizes)  # type: ignore[arg-type]
        stages = lay_out_stages(model, capacity, replace(settings, dtype=given["dtype"]), backend)
        layout = stages[stage := stage_of(orders.rank, settings)].layout
        self._checkpoints = CheckpointReader(
            configured, weights, model, layout, stage, settings, backend
        )
        assert layout.capacity == capacity, "every rank's share has the same shapes"
        program = as_stage(backend.record(layout, weights.read, exchange), layout, links)
        size = sum(map(backend.weight_bytes, layout.weights()))
        steps.send({"weights": size, "block_bytes": layout.blocks.size})
        steps.receive()  # Warming up runs collectives, so it waits until all have loaded.
        program.get_ready(False)
        self._recorded = program, layout
        self._heartbeat = Heartbeat(self._channels[Purpose.LIFE], links, settings.watchdog_timeout)
        steps.send({})
        return settings

    def _link(self, settings: Settings, reply: Message) -> Links:
        """Sends rank 0 the `reply` with an address, and connects to its neighbours at theirs."""
        orders, steps, admitted = self._orders, self._steps, dict[Place, Channel]()
        places, on_node_0 = callers(orders.rank, settings), range(settings.local_ranks)
        # Node 0 may listen on all its addresses, and each rank knows which of them it can reach.
        host = orders.host if orders.rank in on_node_0 else steps.socket.getsockname()[0]
        with listen(host, 0) if places else nullcontext() as listener:
            steps.send({**reply, "address": listener and listener.getsockname()[:2]})
            addresses = steps.receive()[0]["addresses"]
            if listener:
                admit_all(Gatekeeper(listener, places, orders.secret), admitted)

        def call(rank: int, place: Place) -> Channel:
            host = orders.host if rank in on_node_0 else addresses[rank][0]
            return join(host, addresses[rank][1] if rank else orders.port, place, orders.secret)

        return make_links(orders.rank, settings, admitted, call)

    def _take_adapters(self) -> None:
        """Prepares adapters beside the steps, and notices at any time that rank 0 has gone."""
        while (received := self._adapters.receive())[0]:
            assert self._recorded
            (program, layout), message = self._recorded, received[0]
            if "rows" in message:
                self._adapters.send({}, self._held_rows(message["staged"], *message["rows"]))
                continue
            if "checkpoint" in message:
                self._adapters.send(self._stage(program, **message))
                continue
            own = shard_adapter(unpack_adapter(*received), layout.ops)
            self._prepared[message["number"]] = prepared = program.adapters.prepare(own)
            self._adapters.send({"size": program.adapters.size(prepared)})

    def _held_rows(self, staged: int | None, index: int, first: int, end: int) -> list[Array]:
        """Returns rows of the whole graph's weight with that index, if this stage holds it."""
        assert self._recorded
        program, layout = self._recorded
        holder = program.adapters if staged is None else self._staged[staged]
        weight = layout.graph.whole.weights()[index]
        return [holder.base_rows(weight, first, end)] if weight in layout.weights() else []

    def _stage(self, program: Program, number: int, checkpoint: str, sample: str) -> Message:
        """Stages this rank's share of new weights, and returns the answer for rank 0."""
        try:
            with refusing_failures(checkpoint):
                folder = open_folder(checkpoint)
                opened = self._checkpoints.open(folder)
                if sample_checkpoint(folder) != sample:
                    raise ModelError(
                        f"{checkpoint}: its weights are not those that rank 0 has read"
                    )
                self._staged[number] = opened.stage(program)
        except PlayheadError as error:
            return {"error": str(error)}
        except Exception as error:  # The old weights are whole, so the rank can go on.
            log.exception("new weights could not be staged")
            return {"error": f"{type(error).__name__}; see the log"}
        return {}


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
