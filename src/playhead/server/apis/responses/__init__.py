"""OpenAI's Responses API: its items become a chat, and the reply becomes items."""
