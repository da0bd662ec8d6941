"""Data parallelism: copies of the server on Ray Serve, behind one ingress."""
