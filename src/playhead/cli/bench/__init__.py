"""Measures any OpenAI-compatible server from outside."""
