"""The prefix cache: a radix tree over full pages of tokens."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field

TOKEN_BYTES = array("i").itemsize


@dataclass(eq=False, slots=True)
class Node:
    """A run of pages. Tokens are kept as bytes, which compare at the speed of memory."""

    parent: "Node | None" = None
    tokens: bytearray = field(default_factory=bytearray)
    pages: list[int] = field(default_factory=list)
    num_holders: int = 0  # requests that read this node, on their way to it or to one below
    salt: bytes = b""  # of a child of the root: it precedes the tokens in its key
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by their first page's tokens


class RadixCache:
    """Owns every page in its tree. A request holds one node, which keeps that whole path alive."""

    def __init__(self, page_size: int) -> None:
        self.root = Node()
        self.num_idle_pages = 0
        self._page_bytes = page_size * TOKEN_BYTES
        # Nodes without holders, oldest first. A node turns idle no earlier than its children do,
        # so the first is always a leaf.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def follow(self, node: Node, tokens: bytes, salt: bytes) -> tuple[Node, list[int]]:
        """Move a hold from `node` down as far as `tokens` match; also return the pages passed."""
        pages: list[int] = []
        start = 0
        while child := node.children.get(self._key_below(node, tokens, start, salt)):
            num_matched = self._count_matching_pages(child, tokens, start)
            node = child if num_matched == len(child.pages) else self._split(child, num_matched)
            if node.num_holders == 0:
                del self._idle[node]
                self.num_idle_pages -= len(node.pages)
            node.num_holders += 1
            pages += node.pages
            start += len(node.tokens)
        return node, pages

    def extend(self, node: Node, tokens: bytes, salt: bytes, pages: list[int]) -> Node | None:
        """Take over `pages`, which follow the held `node`, and move the hold to their end.

        Returns None, and takes nothing, if the tree already continues with the same tokens.
        """
        key = self._key_below(node, tokens, 0, salt)
        if key in node.children:
            return None
        if node.children or node.num_holders != 1:
            child = node.children[key] = Node(node, num_holders=1, salt=key[: -self._page_bytes])
            node = child
        node.tokens += tokens
        node.pages += pages
        return node

    def let_go(self, node: Node) -> None:
        while node.parent is not None:
            node.num_holders -= 1
            if node.num_holders == 0:
                self._idle[node] = None
                self.num_idle_pages += len(node.pages)
            node = node.parent

    def evict(self, num_pages: int) -> list[int]:
        """Give up the least recently used pages. There must be that many idle ones."""
        freed: list[int] = []
        while (num_missing := num_pages - len(freed)) > 0:
            leaf = next(iter(self._idle))
            assert leaf.parent is not None and not leaf.children
            freed += leaf.pages[-num_missing:]
            if num_missing < len(leaf.pages):
                del leaf.pages[-num_missing:], leaf.tokens[-num_missing * self._page_bytes :]
            else:
                del self._idle[leaf], leaf.parent.children[self._key(leaf)]
        self.num_idle_pages -= num_pages
        return freed

    def quarantine(self, node: Node) -> None:
        """Make the path to `node`, and all below that path, unreachable. Eviction frees it."""
        while node.parent is not None and node.parent is not self.root:
            node = node.parent
        if node.parent is self.root:
            key = self._key(node)
            node.parent = Node(children={key: self.root.children.pop(key)})

    def _key(self, node: Node) -> bytes:
        return node.salt + node.tokens[: self._page_bytes]

    def _key_below(self, node: Node, tokens: bytes, start: int, salt: bytes) -> bytes:
        page = tokens[start : start + self._page_bytes]
        return salt + page if node is self.root and len(page) == self._page_bytes else page

    def _count_matching_pages(self, node: Node, tokens: bytes, start: int) -> int:
        def differs(index: int) -> bool:
            return not tokens.startswith(node.tokens[: (index + 1) * self._page_bytes], start)

        if tokens.startswith(node.tokens, start):
            return len(node.pages)
        return bisect_left(range(len(node.pages)), True, key=differs)

    def _split(self, lower: Node, num_pages: int) -> Node:
        """Put the first pages of `lower` in a new node above it. Holds on `lower` stay valid."""
        assert lower.parent is not None
        num_bytes = num_pages * self._page_bytes
        upper = Node(
            lower.parent, lower.tokens[:num_bytes], lower.pages[:num_pages], lower.num_holders
        )
        upper.salt, lower.salt = lower.salt, b""
        del lower.tokens[:num_bytes], lower.pages[:num_pages]
        lower.parent.children[self._key(upper)] = upper
        upper.children[self._key(lower)] = lower
        lower.parent = upper
        if upper.num_holders == 0:
            self._idle[upper] = None
        return upper
