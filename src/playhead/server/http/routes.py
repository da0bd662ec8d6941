"""Names a request's route for the metrics. A path is the client's text, and is never a label."""

from collections.abc import Iterable

from starlette.routing import compile_path


class RouteNames:
    """A server's routes, by their paths as they were declared."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = frozenset(paths)
        self._patterns = [compile_path(path)[:2] for path in sorted(self._paths) if "{" in path]

    def of(self, path: str) -> str:
        """Returns a route such as `/v1/models/{name}`, or `other`."""
        if path in self._paths:
            return path
        return next((name for pattern, name in self._patterns if pattern.match(path)), "other")
