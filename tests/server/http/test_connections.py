"""The limits on the number of connections, and on the time to send a request."""

import asyncio
import logging
import resource
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
from starlette.responses import PlainTextResponse

from playhead.server.http import uvicorn_server
from playhead.server.http.connections import ConnectionLimits, fit_open_files
from playhead.server.http.guard import Traffic
from playhead.server.http.uvicorn_server import DrainingServer
from tests.support.engines import wait_until


@contextmanager
def limited(monkeypatch, **limits):
    """Yields a server whose /wait answers only at the end, and a function that connects to it."""
    monkeypatch.setattr(uvicorn_server, "_TICKS_TO_AGE", 1)
    monkeypatch.setattr(uvicorn_server, "_TICK_SECONDS", 1)  # Time passes ten times as fast.
    released = threading.Event()

    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        while scope["path"] == "/wait" and not released.is_set():
            await asyncio.sleep(0.01)
        text = "!" * (32 << 20 if scope["path"] == "/large" else 1)
        await PlainTextResponse(text)(scope, receive, send)

    def connect(data=b""):
        connection = stack.enter_context(socket.create_connection(address, timeout=30))
        connection.sendall(data)
        return connection

    server = DrainingServer(app, Traffic(), lambda: None, 1, limits=ConnectionLimits(**limits))
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(server.stop)
        stack.callback(released.set)
        yield server.server_state.connections, connect, released


def get(path):
    return b"GET %b HTTP/1.1\r\n\r\n" % path.encode()


def status(connection):
    return int(connection.recv(4096).split()[1])


def test_a_request_that_comes_too_slowly_gets_408_but_a_slow_answer_is_waited_for(monkeypatch):
    with limited(monkeypatch, read_seconds=3) as (_, connect, released):
        answered, silent = connect(get("/wait")), connect()
        half_head = connect(b"GET / HTTP/1.1\r\nHost: loc")
        half_body = connect(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n1234")
        assert (status(half_head), status(half_body), silent.recv(1)) == (408, 408, b"")
        released.set()
        assert status(answered) == 200


def test_a_client_that_never_reads_its_reply_is_dropped(monkeypatch):
    monkeypatch.setattr(uvicorn_server, "_UNREAD_SECONDS", 2)
    with limited(monkeypatch) as (connections, connect, _):
        assert status(connect(get("/large"))) == 200
        wait_until(lambda: not connections)


def test_at_the_limit_the_idlest_gives_way_and_if_none_is_idle_only_probes_pass(
    monkeypatch, caplog
):
    with limited(monkeypatch, most=3, read_seconds=600) as (connections, connect, released):
        idle, busy = connect(b"GET /wa"), [connect(get("/wait")) for _ in range(2)]
        wait_until(lambda: len(connections) == 3 and any(each.waited for each in [*connections]))
        busy.append(connect(get("/wait")))
        assert idle.recv(1) == b""
        wait_until(lambda: sum(bool(each.cycle) for each in [*connections]) == 3)
        assert [status(connect(get("/"))) for _ in range(5)] == [503] * 5
        assert status(connect(get("/health"))) == 200
        released.set()
        assert [status(each) for each in busy] == [200] * 3
    assert len([each for each in caplog.records if each.levelno >= logging.WARNING]) == 1


def test_a_connection_that_is_just_opening_counts_once(monkeypatch):
    clients, made = [], uvicorn_server._BoundedProtocol.connection_made

    def bring_the_next(protocol, transport):
        made(protocol, transport)
        if len(clients) < 2:
            clients.append(connect(get("/")))

    monkeypatch.setattr(uvicorn_server._BoundedProtocol, "connection_made", bring_the_next)
    with limited(monkeypatch, most=3, read_seconds=600) as (_, connect, _):
        connect(get("/wait"))
        wait_until(lambda: len(clients) == 2)
        assert [status(each) for each in clients] == [200, 200]


@pytest.mark.parametrize(
    ("soft", "hard", "raised", "most"),
    [(1024, 1 << 20, 4352, 4096), (1024, 1024, 1024, 768), (8192, 8192, 8192, 4096)],
)
def test_the_limit_of_open_files_is_raised_or_else_obeyed(monkeypatch, soft, hard, raised, most):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda kind, pair: limits.append(pair))
    assert (fit_open_files(ConnectionLimits()).most, limits[-1]) == (most, (raised, hard))
