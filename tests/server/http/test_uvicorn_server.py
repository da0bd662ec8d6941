"""uvicorn still has the internals that `uvicorn_server.py` overrides, and still calls them."""

import asyncio
import inspect
import socket

import pytest
import uvicorn
from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.server.http import uvicorn_server
from playhead.server.http.guard import Traffic
from playhead.server.http.limits import MAX_HEAD_BYTES
from playhead.server.http.uvicorn_server import DrainingServer, FrontEndServer

APP = PlainTextResponse("!")
OVERRIDES = {
    (DrainingServer, uvicorn.Server): {"on_tick", "shutdown"},
    (FrontEndServer, uvicorn.Server): {"handle_exit"},
    (uvicorn_server._Server, uvicorn.Server): {"startup", "on_tick", "shutdown"},
    (uvicorn_server._BoundedProtocol, HttpToolsProtocol): {
        "connection_made",
        "on_message_begin",
        "on_headers_complete",
        "on_message_complete",
        "data_received",
    },
}


@pytest.mark.parametrize(("ours", "theirs"), OVERRIDES)
def test_exactly_the_intended_methods_are_overridden_and_their_signatures_match(ours, theirs):
    overridden = {name for name in vars(ours) if name[:2] != "__" and hasattr(theirs, name)}
    assert overridden == OVERRIDES[ours, theirs]
    for name in overridden:
        forms = [
            (list(inspect.signature(method).parameters), inspect.iscoroutinefunction(method))
            for method in (getattr(ours, name), getattr(theirs, name))
        ]
        assert forms[0] == forms[1], name


def get(address, headers=b""):
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nConnection: close\r\n%b\r\n" % headers)
        return connection.makefile("rb").read()


def test_a_failure_stops_the_server_which_still_answers_while_it_closes_the_engine():
    failed, traffic, while_closing = [], Traffic(), []

    async def run(listener):
        address = listener.getsockname()

        def close():
            while_closing.append((traffic.draining, get(address)[-1:]))

        server = DrainingServer(APP, traffic, close, 1, has_failed=lambda: bool(failed))
        serving = asyncio.create_task(server.serve([listener]))
        long = b"X: %b\r\n" % (b"a" * (MAX_HEAD_BYTES // 2))
        assert (await asyncio.to_thread(get, address, long)).endswith(b"!")
        with pytest.raises(ConnectionError):
            await asyncio.to_thread(get, address, long * 128)
        failed.append(True)
        await asyncio.wait_for(serving, 30)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(run(listener))
    assert while_closing == [(True, b"!")]
