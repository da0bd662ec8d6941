"""Benchmarks: of any OpenAI-compatible server from outside, and of each op of a replay."""
