"""A follower's heartbeats. The tests of ranks and stages freeze real processes."""

import socket
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

from playhead.runtime.parallel import heartbeats
from playhead.runtime.parallel.channel import Channel
from playhead.runtime.parallel.links import Links
from tests.support.engines import wait_until


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def pair():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
            return [stack.enter_context(closing(Channel(end))) for end in ends]

        yield pair


def test_a_rank_is_stuck_only_while_it_waits_for_no_other(connect, monkeypatch):
    monkeypatch.setattr(heartbeats, "_LEAST_TIMEOUT_SECONDS", 0)
    (life, heard), (previous, stage_before) = connect(), connect()
    heartbeat = heartbeats.Heartbeat(life, Links([], previous, None), timeout=0.05)
    waiting = threading.Thread(target=previous.receive_into, args=(np.empty(1),))
    waiting.start()
    wait_until(lambda: previous.is_waiting)
    with heartbeat.timing_step():
        assert [heard.receive()[0] for _ in range(60)] == [{}] * 60  # Four times the timeout.
        stage_before.send_array(np.ones(1))
        waiting.join()
        loss = heartbeats.await_loss([heard], timeout=30, is_closing=lambda: False)
    assert loss == (1, "it has been stuck in a step for 0.05 s (--watchdog-timeout)")


def test_a_step_that_is_slow_but_passes_its_collectives_is_not_stuck(connect, monkeypatch):
    """The rank is the slowest of its group, so each sum is there before it asks."""
    (life, heard), (collective, rank_0) = connect(), connect()
    turn, naps = threading.Barrier(2), iter(range(200))

    def sleep(seconds):
        if next(naps, None) is None:
            raise OSError  # Which ends the thread.
        turn.wait()
        turn.wait()

    monkeypatch.setattr(heartbeats, "time", SimpleNamespace(sleep=sleep))
    heartbeat = heartbeats.Heartbeat(life, Links([collective], None, None), timeout=15)
    assert heard.receive()[0] == {}

    def beat():
        turn.wait()
        turn.wait()
        return heard.receive()[0]

    with heartbeat.timing_step():
        for _ in range(10):  # 100 seconds in all.
            assert [beat() for _ in range(10)] == [{}] * 10
            rank_0.send_array(np.ones(1))
            collective.receive_into(np.empty(1))
        assert "stuck in a step for 15 s" in [beat() for _ in range(100)][-1]["error"]


def test_what_the_socket_does_not_take_at_once_is_given_back(connect):
    (near, far), rows = connect(), np.arange(1 << 23, dtype=np.float32).reshape(-1, 64)
    rest = near.send_some(rows)
    assert 0 < rest.nbytes < rows.nbytes
    sender = threading.Thread(target=near.send_array, args=(rest,))
    sender.start()
    np.testing.assert_array_equal(far.receive_into(np.empty_like(rows)), rows)
    sender.join()
