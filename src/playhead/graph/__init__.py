"""The op vocabulary, the recorder, the passes and the arena."""
