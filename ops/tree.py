"""The two ends of a step: placing its tokens in their rows, and keeping those that were right."""

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.tables import NO_TOKEN, Nodes, Places, RowTables, find_slots


@accelerated
def place_tokens(inputs: Tensor, tables: RowTables, page_size: int, places: Places) -> None:
    """Fill `places` from the rows' true lengths, and record each token in its slot.

    inputs: [3, num_tokens], each token's row (-1 for padding), its offset among that row's new
    tokens, and its id, or NO_TOKEN to take the node at that offset in the row's tree.
    """
    rows, offsets, given = inputs
    is_live, in_tree = rows >= 0, (rows >= 0) & (given == NO_TOKEN)
    row, node = rows.clamp(min=0), torch.where(in_tree, offsets, 0)
    length = tables.lengths[row]
    key = torch.where(is_live, length + offsets, 0)
    token = torch.where(in_tree, tables.tree_tokens[row, node], given * is_live)
    slot = find_slots(tables.pages, row, key, page_size)

    depth, mask = torch.zeros_like(node), in_tree << node
    while node.any():
        depth += node > 0
        node = torch.where(node > 0, tables.tree_parents[row, node], 0)
        mask |= in_tree << node

    places.row.copy_(rows)
    places.token.copy_(token)
    places.position.copy_(torch.where(in_tree, length + depth, key))
    places.slot.copy_(torch.where(is_live, slot, -1))
    places.end.copy_((key + 1) * is_live)
    places.num_visible.copy_(torch.where(in_tree, length, places.end))
    places.tree_mask.copy_(mask)
    tables.history[slot[is_live]] = token[is_live]


@accelerated
def accept_samples(
    samples: Tensor, nodes: Nodes, places: Places, tables: RowTables, accepted: Tensor
) -> None:
    """Walk each tree from its root along the drafts that equal their parent's sample.

    Advances the row's length, and makes the last sample the root of its next tree.
    samples: [num_nodes], NO_TOKEN where the logits were not finite
    accepted: [num_nodes, 2], filled from each root on with the path's nodes and their samples, and
    with NO_TOKEN up to the tree's width. A path that meets a failed sample is left empty.
    """
    sampled = samples.tolist()
    for root, (place, width) in enumerate(torch.stack(nodes, dim=1).tolist()):
        if not width:
            continue
        row = int(places.row[place])
        parents, drafts = tables.tree_parents[row].tolist(), tables.tree_tokens[row].tolist()
        path = [0]
        for node in range(1, width):
            if parents[node] == path[-1] and drafts[node] == sampled[root + path[-1]]:
                path.append(node)
        tokens = [sampled[root + node] for node in path]
        accepted[root : root + width] = NO_TOKEN
        if tokens[-1] != NO_TOKEN:
            pairs = [(root + node, token) for node, token in zip(path, tokens, strict=True)]
            accepted[root : root + len(path)] = accepted.new_tensor(pairs)
        for depth, token in enumerate(tokens[:-1], 1):
            tables.history[places.slot[place + depth]] = token
        tables.lengths[row] = places.position[place] + len(path)
        tables.tree_tokens[row, 0] = max(tokens[-1], 0)


@accelerated
def compact_cache(cache: Tensor, nodes: Nodes, places: Places, accepted: Tensor) -> None:
    """Move the KV of each accepted path to the slots that follow its root.

    cache: [num_layers, 2, num_slots, num_kv_heads, head_dim]
    """
    for root, width in enumerate(nodes.tree_width.tolist()):
        sources = accepted[root : root + width, 0]
        sources = sources[sources != NO_TOKEN]
        targets = nodes.place[root : root + len(sources)]
        cache[:, :, places.slot[targets]] = cache[:, :, places.slot[nodes.place[sources]]]
