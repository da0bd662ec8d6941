"""`Engine` and `AsyncEngine`, and what joins a front end to the core."""
