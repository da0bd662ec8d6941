"""The prefix cache's tiers below the pool: the host's memory, and a folder on disk."""
