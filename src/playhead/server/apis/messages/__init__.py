"""Anthropic's Messages API: its blocks become a chat, and the reply becomes blocks."""
