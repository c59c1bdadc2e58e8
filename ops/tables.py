"""The device state that operations read and write. Tensors are int32 unless they say otherwise."""

from typing import NamedTuple

from torch import Tensor

MAX_TREE_WIDTH = 31  # a node's ancestors are the bits of one int32
NO_TOKEN = -1


class RowTables(NamedTuple):
    """Each running request has one row."""

    lengths: Tensor  # [num_rows]: tokens whose KV is in place. This is the true length.
    pages: Tensor  # [num_rows, max_pages]
    tree_tokens: Tensor  # [num_rows, max_width]: the last token sampled, then any drafts
    tree_parents: Tensor  # [num_rows, max_width]: of each draft; a parent precedes its children
    history: Tensor  # [num_slots]: the token whose KV is in each slot


class Places(NamedTuple):
    """Where each of a step's tokens stands. All are [num_tokens].

    A token attends to its row's first `num_visible` keys, and to key `num_visible + i` if bit `i`
    of its `tree_mask` is set. Padding has row -1 and slot -1, and attends to nothing.
    """

    row: Tensor
    token: Tensor
    position: Tensor
    slot: Tensor
    num_visible: Tensor
    tree_mask: Tensor
    end: Tensor  # one past its own key. In a tree this is not its position plus one.


class Nodes(NamedTuple):
    """The tokens after which a step samples: a stream's whole tree, and a chunk's last token."""

    place: Tensor  # [num_nodes]: its index among the step's tokens
    tree_width: Tensor  # [num_nodes]: at a root, the nodes of its tree; elsewhere 0


class SamplingTables(NamedTuple):
    """Each row's settings: [num_rows] each, but for the two lists of biases."""

    prompt_length: Tensor
    min_length: Tensor
    key_low: Tensor
    key_high: Tensor
    top_k: Tensor
    num_biases: Tensor
    num_stops: Tensor
    temperature: Tensor  # float32, as are the next five
    top_p: Tensor
    min_p: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    repetition_penalty: Tensor
    bias_tokens: Tensor  # [num_rows, max_biases]: `num_biases` own ones, then `num_stops` stops
    bias_values: Tensor  # [num_rows, max_biases] float32


def find_slots(pages: Tensor, rows: Tensor, keys: Tensor, page_size: int) -> Tensor:
    return pages[rows, keys // page_size] * page_size + keys % page_size


def sees(keys: Tensor, num_visible: Tensor, tree_mask: Tensor) -> Tensor:
    """Whether each key is on a token's path; see `Places`."""
    bit = (keys - num_visible).clamp(0, 31)
    return (keys < num_visible) | (tree_mask >> bit & 1).bool()
