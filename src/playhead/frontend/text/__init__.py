"""Tokenizers, chat templates, stop strings, tool calls and structured output."""
