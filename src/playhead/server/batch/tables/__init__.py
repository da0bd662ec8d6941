"""Tables in and out: asks a model one question about each row. `run.py` has the whole path."""
