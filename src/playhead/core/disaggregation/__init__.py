"""Split prefill and decode: a decode server orders what it lacks from a prefill server."""
