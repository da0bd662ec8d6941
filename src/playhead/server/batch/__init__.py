"""Runs a file of requests with no server, through the same wire types."""
