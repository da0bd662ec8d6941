"""Offline batch inference: runs a file of requests through the APIs' types, with no HTTP."""
