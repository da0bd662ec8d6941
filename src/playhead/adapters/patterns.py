"""Matches the regular expressions of an adapter's config against module names, in bounded time.

Python's engine can backtrack for hours while it holds the GIL, which would stop every step. So a
pattern goes to Rust's, which takes linear time, or if it needs Python's, to a child process.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache

_CHILD = """
import json, re, resource, signal, sys
patterns, names, seconds = json.load(sys.stdin)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
signal.signal(signal.SIGVTALRM, lambda *_: sys.exit("it backtracks for too long"))
signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
matchers = [re.compile(pattern).fullmatch for pattern in patterns]
print(json.dumps([next((i for i, m in enumerate(matchers) if m(n)), None) for n in names]))
"""


class PatternError(ValueError):
    """A pattern is not valid, or takes too long."""


def first_matches(patterns: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Finds, for each name that a pattern matches whole, the index of the first that does."""
    if not patterns:
        return {}
    indices: Sequence[int | None]
    if matchers := _linear_matchers(patterns):
        indices = [next((i for i, m in enumerate(matchers) if m(name)), None) for name in names]
    else:
        indices = _match_in_child(tuple(patterns), tuple(names))
    return {name: i for name, i in zip(names, indices, strict=True) if i is not None}


def _linear_matchers(patterns: Sequence[str]) -> list[Callable[[str], bool]] | None:
    """Compiles the patterns for Rust's engine, or gives None if one has look-around or the like."""
    try:
        from pydantic_core import SchemaError, SchemaValidator, core_schema
    except ImportError:  # The engine runs without the server's packages.
        return None
    try:
        whole = (f"^(?:{pattern})$" for pattern in patterns)
        schemas = (core_schema.str_schema(pattern=p, regex_engine="rust-regex") for p in whole)
        return [SchemaValidator(schema).isinstance_python for schema in schemas]
    except (SchemaError, UnicodeError):
        return None


@lru_cache(maxsize=16)  # A trainer gives every adapter the same patterns.
def _match_in_child(patterns: tuple[str, ...], names: tuple[str, ...]) -> tuple[int | None, ...]:
    seconds = 1 + len(names) / 1000  # Of its CPU time, so a busy machine changes nothing.
    child = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _CHILD],
        input=json.dumps([patterns, names, seconds]),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        raise PatternError(child.stderr.strip().rpartition("\n")[2][:200] or "it was killed")
    return tuple(json.loads(child.stdout))
