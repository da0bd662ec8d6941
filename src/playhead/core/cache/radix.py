"""An index from prefixes to the pages that hold them, with one page to a node."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    page: int
    key: Hashable
    parent: "Node | None"
    children: "dict[Hashable, Node]" = field(default_factory=dict)
    holders: int = 0


class RadixTree:
    """Whoever holds a node holds its ancestors too, so the oldest idle node is always a leaf."""

    def __init__(self) -> None:
        self.root = Node(-1, None, None)
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def idle(self) -> int:
        return len(self._idle)

    def add(self, parent: Node, key: Hashable, page: int) -> Node:
        """Returns the node held. If the key was there already, it keeps the page that it had."""
        node = parent.children.get(key)
        if node is None:
            node = parent.children[key] = Node(page, key, parent)
        self.hold([node])
        return node

    def hold(self, path: list[Node]) -> None:
        for node in path:
            node.holders += 1
            self._idle.pop(node, None)

    def release(self, path: list[Node]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None

    def uproot(self) -> None:
        """The old nodes can no longer be found, and are evicted as usual once they are idle."""
        self.root = Node(-1, None, None)

    def evict(self) -> int:
        """Forgets the page that was used longest ago, and returns it."""
        node, _ = self._idle.popitem(last=False)
        assert node.parent is not None
        del node.parent.children[node.key]
        return node.page
