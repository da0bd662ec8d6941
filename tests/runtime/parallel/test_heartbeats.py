"""A follower's heartbeats. The tests of ranks and stages freeze real processes."""

import socket
import threading
from contextlib import ExitStack, closing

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


def test_what_the_socket_does_not_take_at_once_is_given_back(connect):
    (near, far), rows = connect(), np.arange(1 << 23, dtype=np.float32).reshape(-1, 64)
    rest = near.send_some(rows)
    assert 0 < rest.nbytes < rows.nbytes
    sender = threading.Thread(target=near.send_array, args=(rest,))
    sender.start()
    np.testing.assert_array_equal(far.receive_into(np.empty_like(rows)), rows)
    sender.join()
