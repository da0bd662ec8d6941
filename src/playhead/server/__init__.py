"""The HTTP server: `http/` is transport and access, and `apis/` has a file for each API."""
