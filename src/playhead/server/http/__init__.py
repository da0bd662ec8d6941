"""HTTP transport and access control."""
