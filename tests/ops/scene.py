"""A step's device state, made up at random, and a way to run both twins of an operation on it."""

import copy
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch

from ops.attention.interface import Spans
from ops.tables import NO_TOKEN, Nodes, Places, RowTables, SamplingTables
from ops.tree import place_tokens


class Row(NamedTuple):
    length: int
    width: int = 1
    is_chunk: bool = False
    shared: int = 0  # keys in common with the row before; whole pages
    slack: int = 0  # by which the host overestimates the length


class Scene:
    def __init__(
        self, rows, device, page_size=4, max_width=1, padding=0, vocab_size=5, parents=None
    ):
        rng = np.random.default_rng(0)
        self.device, self.page_size = device, page_size
        max_pages = max(row.length + row.width + row.slack for row in rows) // page_size + 1
        pages = rng.permutation(len(rows) * max_pages).reshape(len(rows), -1)
        for index, row in enumerate(rows):
            pages[index, : row.shared // page_size] = pages[index - 1, : row.shared // page_size]
        self.num_slots = pages.size * page_size
        self.written = [
            pages[index, key // page_size] * page_size + key % page_size
            for index, row in enumerate(rows)
            for key in range(row.length + row.width)
        ]
        self.tables = RowTables(
            lengths=self.ints([row.length for row in rows]),
            pages=self.ints(pages),
            tree_tokens=self.ints(rng.integers(vocab_size, size=(len(rows), max_width))),
            tree_parents=self.ints(rng.random((len(rows), max_width)) * np.arange(max_width)),
            history=self.ints(rng.integers(vocab_size, size=self.num_slots)),
        )
        if parents:
            self.tables.tree_parents[:] = self.ints(parents)
        tokens = [
            (index, offset, rng.integers(vocab_size) if row.is_chunk else NO_TOKEN)
            for index, row in enumerate(rows)
            for offset in range(row.width)
        ]
        self.inputs = self.ints(tokens + [(-1, 0, 0)] * padding).T.contiguous()
        self.num_tokens = self.inputs.shape[1]
        self.places = Places(*(self.ints([7] * self.num_tokens) for _ in Places._fields))
        place_tokens.__wrapped__(self.inputs, self.tables, page_size, self.places)

        widths = np.array([row.width for row in rows])
        starts = widths.cumsum() - widths
        lengths = [row.length + row.slack for row in rows]
        columns = range(len(rows)), starts, widths, lengths, [row.shared for row in rows]
        self.spans = Spans(*np.array(columns, np.int32))
        nodes = []
        for start, row in zip(starts, rows, strict=True):
            tree = [(start + node, 0 if node else row.width) for node in range(row.width)]
            nodes += [(start + row.width - 1, 1)] if row.is_chunk else tree
        self.nodes = Nodes(*map(self.ints, zip(*nodes, *[(0, 0)] * padding, strict=True)))

    def ints(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def cache(self, num_kv_heads, head_dim, dtype):
        """One layer's, with NaN in every slot that no row has written."""
        cache = torch.full((2, self.num_slots, num_kv_heads, head_dim), torch.nan, dtype=dtype)
        cache[:, self.written] = torch.randn(cache.shape)[:, self.written].to(dtype)
        return cache.to(self.device)

    def settings(self, **given):
        """Neutral but for what is given: one value, or one for each row."""
        num_rows = len(self.tables.lengths)
        floats = {"temperature": 1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        floats |= {"frequency_penalty": 0, "presence_penalty": 0, "bias_values": [[0]]}
        keys = {"key_low": np.arange(num_rows) * 7919 - 5, "key_high": -(2**31)}
        values = dict.fromkeys(SamplingTables._fields, 0) | floats | keys | {"bias_tokens": [[0]]}
        tensors = {}
        for name, value in (values | given).items():
            tensor = torch.tensor(value).to(torch.float32 if name in floats else torch.int32)
            tensors[name] = tensor.expand(num_rows, *tensor.shape[1:]).contiguous().to(self.device)
        return SamplingTables(**tensors)


def run_twins(operation, *arguments):
    """(result, arguments afterwards) of the torch version and of the kernel, on separate copies."""
    module = import_module(operation.__module__.replace("ops.", "ops.kernels."))
    outcomes = []
    for twin in (operation.__wrapped__, getattr(module, operation.__name__)):
        own = copy.deepcopy(arguments)
        outcomes.append((twin(*own), own))
    return outcomes


def assert_twins_agree(operation, *arguments, tolerance=1e-4):
    plain, kernel = run_twins(operation, *arguments)
    torch.testing.assert_close(kernel, plain, atol=tolerance, rtol=tolerance, equal_nan=True)
    return plain
