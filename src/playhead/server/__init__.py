"""The HTTP API. Wire types stay in here."""
