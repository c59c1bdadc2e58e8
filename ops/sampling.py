"""Choosing tokens. A draw is a pure function of a row's key, a position and a token id."""

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.tables import NO_TOKEN, Nodes, Places, SamplingTables

# The odd multipliers of MurmurHash3's 32-bit finalizer, as signed integers.
FIRST_MULTIPLIER = 0x85EBCA6B - 2**32
SECOND_MULTIPLIER = 0xC2B2AE35 - 2**32
# Takes 31 random bits, plus a half, strictly inside (0, 1) even after rounding to float32.
UNIFORM_SCALE = 2.0**-31 * (1 - 2.0**-23)


@accelerated
def sample(
    logits: Tensor, nodes: Nodes, places: Places, settings: SamplingTables, samples: Tensor
) -> None:
    """The token with the highest sum of scaled logit and Gumbel noise, among those kept.

    A token is kept if fewer than `top_k` tokens are likelier, together with less than `top_p` of
    the probability, and if it is at least `min_p` times as likely as the likeliest.
    logits: [num_nodes, vocab_size] float32
    samples: [num_nodes], filled with the tokens, and with NO_TOKEN where the logits are not finite
    """
    rows, positions = places.row[nodes.place], places.position[nodes.place]
    highest, tokens = logits.max(dim=1)
    is_finite = highest.isfinite()
    for node in (is_finite & (settings.temperature[rows] > 0)).nonzero()[:, 0].tolist():
        row = rows[node]
        scaled = logits[node] / settings.temperature[row]
        kept = _keep(scaled, int(settings.top_k[row]), settings.top_p[row], settings.min_p[row])
        noise = gumbel(settings.key_low[row], settings.key_high[row], positions[node], kept.int())
        tokens[node] = kept[(scaled[kept] + noise).argmax()]
    samples.copy_(torch.where(is_finite, tokens, NO_TOKEN))


def gumbel(key_low: Tensor, key_high: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    first = _mix(key_low ^ _mix(position))
    second = _mix(key_high + first)
    bits = _mix(_mix(tokens ^ first) + second) & 0x7FFFFFFF
    # The winning draws come from uniforms near 0, where float32 is finest.
    return -(-(-(bits + 0.5) * UNIFORM_SCALE).log1p()).log()


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16 & 0xFFFF)


def _keep(scaled: Tensor, top_k: int, top_p: Tensor, min_p: Tensor) -> Tensor:
    floor = scaled.max() + min_p.log()
    if top_k or top_p < 1:
        # Tokens this unlikely have less than 1 - top_p together, so they need no sorting.
        log_total = scaled.logsumexp(0)
        relevant = scaled[scaled >= log_total + ((1 - top_p) / (2 * len(scaled))).log()]
        ranked = relevant.topk(min(top_k or len(relevant), len(relevant))).values
        if top_p < 1:
            ranked = ranked[: 1 + int(((ranked - log_total).exp().cumsum(0) < top_p).sum())]
        floor = floor.maximum(ranked[-1])
    return (scaled >= floor).nonzero()[:, 0]
