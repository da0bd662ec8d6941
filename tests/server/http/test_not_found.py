"""A request for a route that does not exist is told the nearest one."""

import pytest


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "POST /v1/chat/completions, so end the client's base URL with /v1"),
        ("/completions", "POST /v1/completions"),
        ("/v1/chat/completion", "POST /v1/chat/completions"),
        ("/v1//Chat/Completions", "POST /v1/chat/completions"),
        ("/openai/v1/completions", "POST /v1/completions"),
        ("/v1/v1/messages", "POST /v1/messages"),
        ("/api/chat", "POST /v1/chat/completions"),
        ("/v1/infill", "POST /infill"),
        ("/v1/modles", "GET /v1/models"),
        ("/v1", "GET /v1/models"),
        ("/v1/files", "the API is under /v1"),
        ("/a" * 4000, "the API is under /v1"),
    ],
    ids=lambda value: value[:24],
)
def test_a_404_names_the_nearest_route(server, path, hint):
    reply = server.post(path)
    assert reply.status_code == 404
    assert hint in reply.json()["error"]["message"]
    assert len(reply.text) < 400


def test_a_405_names_the_method(server):
    reply = server.http.get("/v1/chat/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert "takes POST, not GET" in reply.json()["error"]["message"]
