"""Which tokens run next. Integers only: it runs, and is fuzzed, with no model."""
