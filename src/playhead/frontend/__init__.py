"""Text and media to token ids, and back. It knows no page or step."""
