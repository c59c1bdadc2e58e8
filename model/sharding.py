"""Which part of a model each rank holds, and the collectives that join the parts."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from model.errors import ModelError

ALIGNMENT = 64  # of a rank's share of a width, where the width allows


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    is_invariant: bool = False  # whether every sum over the ranks must go in their order

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads: whole groups, or part of exactly one."""
        if self.size > num_heads:
            raise ModelError(
                f"{self.size} ranks cannot share {num_heads} attention heads; use at most that many"
            )
        group_size = num_heads // num_kv_heads
        if self.size <= num_kv_heads:
            kv_heads = _portion(num_kv_heads, self.rank, self.size)
            return scale(kv_heads, group_size), kv_heads
        kv_head, team = self._find_team(num_kv_heads)
        members, first = (
            _portion(group_size, team.index(self.rank), len(team)),
            kv_head * group_size,
        )
        return range(first + members.start, first + members.stop), range(kv_head, kv_head + 1)

    def experts(self, num_experts: int, num_teams: int) -> tuple[range, "Shard"]:
        """This rank's experts, and its place in the team of ranks that splits their widths."""
        if num_teams > min(self.size, num_experts):
            raise ModelError(
                f"--ep-size {num_teams} is more than the {self.size} ranks or the {num_experts} "
                "experts; lower it"
            )
        index, team = self._find_team(num_teams)
        return _portion(num_experts, index, num_teams), Shard(team.index(self.rank), len(team))

    def split(self, width: int, alignment: int = ALIGNMENT) -> list[range]:
        """Every rank's share of a width."""
        block = math.gcd(width, alignment)
        while block > 1 and width // block < self.size:
            block = math.gcd(width, block // 2)
        return [
            scale(_portion(width // block, rank, self.size), block) for rank in range(self.size)
        ]

    def all_reduce(self, tensor: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        if self.is_invariant and self.size > 2 and op == dist.ReduceOp.SUM:
            tensor.copy_(self._sum_in_order(tensor.flatten()).view(tensor.shape))
        elif self.size > 1:
            dist.all_reduce(tensor, op, self.group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, 0, self.group)
        return tensor

    def gather_columns(self, own: Tensor, shares: list[range], whole: Tensor) -> None:
        """Put each rank's share of the columns side by side in rank 0's `whole`."""
        if padding := max(map(len, shares)) - own.shape[1]:
            own = F.pad(own, (0, padding))
        pieces = [torch.empty_like(own) for _ in shares] if self.rank == 0 else None
        dist.gather(own, pieces, 0, self.group)
        if pieces:
            trimmed = [piece[:, : len(share)] for piece, share in zip(pieces, shares, strict=True)]
            torch.cat(trimmed, dim=1, out=whole)

    def _sum_in_order(self, values: Tensor) -> Tensor:
        """Each rank sums a share. An all-reduce would start at a rank that depends on the place."""
        whole = F.pad(values, (0, -len(values) % self.size))
        shares = torch.empty_like(whole)
        dist.all_to_all_single(shares, whole, group=self.group)
        total = reduce(torch.add, shares.float().chunk(self.size))
        dist.all_gather([*whole.chunk(self.size)], total.to(whole.dtype), self.group)
        return whole[: len(values)]

    def _find_team(self, num_teams: int) -> tuple[int, range]:
        """The index and the ranks of this rank's team, among near-equal ones."""
        teams = (_portion(self.size, index, num_teams) for index in range(num_teams))
        return next((index, team) for index, team in enumerate(teams) if self.rank in team)


def scale(indices: range, factor: int) -> range:
    return range(indices.start * factor, indices.stop * factor)


def _portion(total: int, index: int, count: int) -> range:
    """One of `count` near-equal runs."""
    return range(-(-total * index // count), -(-total * (index + 1) // count))
