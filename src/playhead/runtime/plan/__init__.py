"""Settings, a model and a machine go in; limits and a memory budget come out."""
