"""Writes a scheduled step into the buffers, replays it and reads the results."""
