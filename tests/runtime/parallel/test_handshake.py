"""Only those who know the secret become ranks, and only they are taken for rank 0."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from playhead import Settings, SettingsError
from playhead.runtime.parallel import handshake
from playhead.runtime.parallel.handshake import Gatekeeper, Place, Purpose, join
from playhead.runtime.parallel.node import run_node
from tests.support.engines import open_engine, wait_until

SECRET = "only the nodes know this"
PLACE = Place(Purpose.STEPS, 1)
# What a follower of the first release says.
EMPTY_TOKEN = b'2\0\0\0[{"rank": 1, "purpose": "steps", "token": ""}, []]'


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(handshake, "_RETRY_SECONDS", 0)


@contextmanager
def rank_zero():
    """Yields its address, and the channels that it has admitted so far."""
    admitted, done = {}, threading.Event()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Gatekeeper(listener, [PLACE], SECRET)) as gatekeeper,
    ):

        def keep():
            while not done.is_set():
                admitted.update(gatekeeper.admit(0.01))

        keeping = ThreadPoolExecutor(1).submit(keep)
        try:
            yield listener.getsockname(), admitted
        finally:
            done.set()
            keeping.result()


def all_received(connection):
    received = b""
    with suppress(ConnectionResetError):
        while some := connection.recv(4096):
            received += some
    return received


def assert_joins(address, admitted):
    with closing(join(*address, PLACE, SECRET)) as channel:
        wait_until(lambda: admitted)
        with closing(admitted[PLACE]) as other_end:
            other_end.send({"settings": 1})
            assert channel.receive() == ({"settings": 1}, [])


def test_strangers_who_come_first_are_sent_nothing_and_keep_no_rank_out(monkeypatch):
    monkeypatch.setattr(handshake, "_MOST_CALLERS", 4)
    junk = [EMPTY_TOKEN, b"\xff" * 9000, bytes(67), b"GET / HTTP/1.1\r\n\r\n"]
    with ExitStack() as stack:
        with rank_zero() as (address, admitted):
            strangers = [stack.enter_context(socket.create_connection(address)) for _ in range(8)]
            for words in junk:
                strangers.append(stack.enter_context(socket.create_connection(address)))
                strangers[-1].sendall(words)
            socket.create_connection(address).close()
            assert_joins(address, admitted)
        assert {all_received(stranger) for stranger in strangers} == {b""}


@pytest.mark.parametrize(
    ("place", "secret", "logged"),
    [
        (PLACE, "", "has not proved that it knows PLAYHEAD_NODE_SECRET"),
        (PLACE, SECRET + "!", "has not proved that it knows PLAYHEAD_NODE_SECRET"),
        (Place(Purpose.STEPS, 2), SECRET, "no rank 2 is missing"),
    ],
)
def test_a_node_that_is_set_up_wrongly_is_told_what_to_check(caplog, place, secret, logged):
    with rank_zero() as (address, admitted):
        with pytest.raises(SettingsError, match=r"same PLAYHEAD_NODE_SECRET.* own --node-rank"):
            join(*address, place, secret)
        assert not admitted
        assert_joins(address, admitted)
    assert caplog.text.count(logged) == 1


def test_a_recorded_handshake_holds_no_secret_and_convinces_neither_side_again(monkeypatch):
    with (
        rank_zero() as (address, admitted),
        socket.create_server(("127.0.0.1", 0)) as tap,
        socket.create_connection(address) as to_leader,
        ThreadPoolExecutor(1) as pool,
    ):
        joining = pool.submit(join, *tap.getsockname(), PLACE, SECRET)
        with tap.accept()[0] as to_follower:
            to_leader.sendall(hello := to_follower.recv(4096))
            to_follower.sendall(challenge := to_leader.recv(4096))
            to_leader.sendall(proof := to_follower.recv(4096))
            joining.result().close()
            wait_until(lambda: admitted)
            admitted[PLACE].close()
        assert SECRET.encode() not in hello + challenge + proof

        monkeypatch.setattr(handshake, "_MOST_REFUSALS", 1)
        joining = pool.submit(join, *tap.getsockname(), PLACE, SECRET)
        with tap.accept()[0] as to_follower:
            to_follower.recv(4096)
            to_follower.sendall(challenge)
            assert all_received(to_follower) == b""
        with pytest.raises(SettingsError, match="do not accept each other"):
            joining.result()

    with rank_zero() as (address, admitted), socket.create_connection(address) as replayer:
        replayer.sendall(hello + proof)
        all_received(replayer)
        assert not admitted


@pytest.mark.parametrize("secret", [None, "", " " * 40, "hunter2"])
@pytest.mark.parametrize("node_rank", [0, 1])
def test_no_node_starts_without_a_secret(tiny, monkeypatch, secret, node_rank):
    monkeypatch.delenv("PLAYHEAD_NODE_SECRET", raising=False)
    if secret is not None:
        monkeypatch.setenv("PLAYHEAD_NODE_SECRET", secret)
    nodes = {"tp_size": 2, "nnodes": 2, "node_rank": node_rank, "dist_init_addr": "127.0.0.1:1"}
    with pytest.raises(SettingsError, match=r"PLAYHEAD_NODE_SECRET on every node.*openssl rand"):
        run_node(str(tiny), Settings(**nodes)) if node_rank else open_engine(tiny, **nodes)
