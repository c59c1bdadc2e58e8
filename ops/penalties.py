"""Penalties and biases, applied to logits in place."""

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.tables import Nodes, Places, RowTables, SamplingTables, find_slots, sees


@accelerated
def adjust_logits(
    logits: Tensor,
    nodes: Nodes,
    places: Places,
    tables: RowTables,
    settings: SamplingTables,
    page_size: int,
    counts: Tensor,
) -> None:
    """Penalize the output on each node's own path, add its row's biases, and bar early stops.

    logits: [num_nodes, vocab_size] float32
    counts: [any, vocab_size] of zeros, for the kernel to count in; it leaves them zero
    """
    place = nodes.place
    rows = places.row[place]
    is_penalized = settings.repetition_penalty[rows] != 1
    is_penalized |= (settings.frequency_penalty[rows] != 0) | (settings.presence_penalty[rows] != 0)
    for node in is_penalized.nonzero()[:, 0].tolist():
        row = int(rows[node])
        start = int(settings.prompt_length[row])
        keys = torch.arange(start, max(start, int(places.end[place[node]])), device=logits.device)
        keys = keys[sees(keys, places.num_visible[place[node]], places.tree_mask[place[node]])]
        slots = find_slots(tables.pages, rows[node], keys, page_size)
        tokens, count = tables.history[slots].unique(return_counts=True)
        seen, penalty = logits[node, tokens], settings.repetition_penalty[row]
        seen = torch.where(seen > 0, seen / penalty, seen * penalty)
        seen -= count * settings.frequency_penalty[row] + settings.presence_penalty[row]
        logits[node, tokens] = seen

    is_early = places.position[place] + 1 < settings.min_length[rows]
    num_entries = settings.num_biases[rows] + settings.num_stops[rows] * is_early
    for node in num_entries.nonzero()[:, 0].tolist():
        entries = rows[node], slice(int(num_entries[node]))
        logits[node].index_add_(0, settings.bias_tokens[entries], settings.bias_values[entries])
