"""Plans, records and replays a step, on one rank or many."""
