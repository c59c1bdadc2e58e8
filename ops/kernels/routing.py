"""The router of a mixture of experts: its product, and then one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from ops.kernels.chip import admit_next, await_previous, launch
from ops.kernels.linear import linear, write_logits
from ops.kernels.norm import sum_parts
from ops.kernels.tiles import MAX_PRODUCT_TOKENS, count_parts
from ops.routing import Routing

OUT = tl.constexpr(float("-inf"))


def choose_experts(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    is_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    num_tokens, group_size = len(hidden), len(weight) // routing.num_groups
    parts = _find_logits(hidden, weight, is_invariant)
    choices = hidden.new_empty((num_tokens, routing.top_k), dtype=torch.int32)
    gains = torch.empty_like(choices, dtype=torch.float32)
    launch(
        _choose_experts, (num_tokens,), parts, bias, choices, gains, float(routing.gain),
        routing.num_groups, next_power_of_2(routing.num_groups), routing.top_groups,
        group_size, next_power_of_2(group_size), routing.top_k,
        routing.is_sigmoid, routing.normalizes, len(parts), num_warps=1,
    )  # fmt: skip
    return choices, gains


def _find_logits(hidden: Tensor, weight: Tensor, is_invariant: bool) -> Tensor:
    """[num_parts, num_tokens, num_experts] float32, as the parts of a split product are."""
    may_split = is_invariant or len(hidden) <= MAX_PRODUCT_TOKENS
    if may_split and count_parts(len(weight), hidden.shape[1], is_invariant) > 1:
        return linear(hidden, weight, None, True, is_invariant)
    logits = hidden.new_empty((len(hidden), len(weight)), dtype=torch.float32)
    write_logits(hidden, weight, logits, is_invariant)
    return logits[None]


@triton.jit
def _choose_experts(
    parts, bias, choices, gains, gain,
    NUM_GROUPS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, MEMBERS: tl.constexpr, TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr, NORMALIZES: tl.constexpr, NUM_PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    NUM_EXPERTS: tl.constexpr = NUM_GROUPS * GROUP_SIZE
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    experts, exists = groups * GROUP_SIZE + members, (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    sway = 0.0 if bias is None else tl.load(bias + experts, exists, 0.0)
    await_previous(OVERLAPS)

    stride = tl.num_programs(0) * NUM_EXPERTS
    logits = sum_parts(parts + token * NUM_EXPERTS + experts, exists, stride, NUM_PARTS)
    logits = tl.where(exists, logits, OUT)
    if IS_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    # A token that has met NaN still gets distinct experts that exist; its gains carry the NaN on.
    merits = tl.where(exists, tl.where(scores == scores, scores, 0.0) + sway, OUT)
    if TOP_GROUPS < NUM_GROUPS:
        merits = _keep_best_groups(merits, groups, members, TOP_GROUPS)

    # As integers in the same order, since a warp finds the largest of those in one instruction.
    keys = merits.to(tl.int32, bitcast=True)
    keys ^= keys >> 31 & 0x7FFFFFFF
    places = tl.full(keys.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), experts, NUM_EXPERTS))
        is_best = exists & (experts == best)
        places, keys = tl.where(is_best, place, places), tl.where(is_best, -(2**31), keys)
    is_chosen = places < TOP_K
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    tl.store(choices + token * TOP_K + places, experts, is_chosen)
    tl.store(gains + token * TOP_K + places, scores * gain, is_chosen)


@triton.jit
def _keep_best_groups(merits, groups, members, TOP_GROUPS: tl.constexpr):
    best, leader = tl.max(merits, 1, return_indices=True)
    sums = best + tl.max(tl.where(members == leader[:, None], OUT, merits), 1)
    own, other = sums[:, None], sums[None, :]
    is_behind = (other > own) | ((other == own) & (tl.arange(0, merits.shape[0])[None, :] < groups))
    return tl.where(tl.sum(is_behind.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS, merits, OUT)
