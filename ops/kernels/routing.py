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
        group_size, next_power_of_2(group_size), routing.top_k, next_power_of_2(routing.top_k),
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
    GROUP_SIZE: tl.constexpr, MEMBERS: tl.constexpr, TOP_K: tl.constexpr, PLACES: tl.constexpr,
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

    places = tl.arange(0, PLACES)
    chosen, shares = tl.zeros((PLACES,), tl.int32), tl.zeros((PLACES,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(merits == tl.max(merits), experts, NUM_EXPERTS))
        is_best = exists & (experts == best)
        chosen = tl.where(places == place, best, chosen)
        shares = tl.where(places == place, tl.sum(tl.where(is_best, scores, 0.0)), shares)
        merits = tl.where(is_best, OUT, merits)
    if NORMALIZES:
        shares /= tl.sum(shares) + 1e-20
    tl.store(choices + token * TOP_K + places, chosen, places < TOP_K)
    tl.store(gains + token * TOP_K + places, shares * gain, places < TOP_K)


@triton.jit
def _keep_best_groups(merits, groups, members, TOP_GROUPS: tl.constexpr):
    best, leader = tl.max(merits, 1, return_indices=True)
    sums = best + tl.max(tl.where(members == leader[:, None], OUT, merits), 1)
    own, other = sums[:, None], sums[None, :]
    is_behind = (other > own) | ((other == own) & (tl.arange(0, merits.shape[0])[None, :] < groups))
    return tl.where(tl.sum(is_behind.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS, merits, OUT)
