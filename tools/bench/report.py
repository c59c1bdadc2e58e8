"""The figures of a run: how they are worked out, stored and printed."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from statistics import median

import msgspec

from tools.bench.client import BenchError, Stream

Figures = dict[str, float]


class Report(msgspec.Struct):
    label: str
    model: str
    seeds: list[int]
    runs: dict[str, list[Figures]]  # by workload, then in the order of `seeds`

    def medians(self) -> dict[str, Figures]:
        return take_medians(self.runs)

    def write(self, path: Path) -> None:
        stored = msgspec.structs.asdict(self) | {"medians": self.medians()}
        path.write_bytes(msgspec.json.format(msgspec.json.encode(stored), indent=1))


def take_medians(runs: Mapping[str, list[Figures]]) -> dict[str, Figures]:
    return {
        title: {name: round(median(run[name] for run in own), 2) for name in own[0]}
        for title, own in runs.items()
    }


def read_report(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Report)
    except msgspec.DecodeError as error:
        raise BenchError(f"{path} was not written by `run --json`: {error}") from error


def summarize(streams: list[Stream]) -> Figures:
    wall_s = max(s.arrivals[-1] for s in streams) - min(s.sent for s in streams)
    first = [s.arrivals[0] - s.sent for s in streams]
    long = [s for s in streams if s.num_tokens > 1]
    per_token = [(s.arrivals[-1] - s.arrivals[0]) / (s.num_tokens - 1) for s in long]
    gaps = [later - earlier for s in long for earlier, later in pairwise(s.arrivals)]
    return {
        "wall_s": round(wall_s, 2),
        "output_tok_s": round(sum(s.num_tokens for s in streams) / wall_s),
        "ttft_p50_ms": _percentile_ms(first, 0.5),
        "ttft_p99_ms": _percentile_ms(first, 0.99),
        "tpot_p50_ms": _percentile_ms(per_token, 0.5),
        "gap_p99_ms": _percentile_ms(gaps, 0.99),
        "gap_max_ms": _percentile_ms(gaps, 1.0),
        "tokens_per_read": round(sum(s.num_tokens for s in long) / (len(gaps) + len(long)), 2),
    }


def _percentile_ms(seconds: list[float], fraction: float) -> float:
    return round(1000 * sorted(seconds)[int(fraction * (len(seconds) - 1))], 2) if seconds else 0.0


def format_table(rows: Mapping[str, Figures]) -> str:
    names = list(next(iter(rows.values())))
    lines = [["", *names]]
    lines += [[title, *(f"{row[name]:g}" for name in names)] for title, row in rows.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([title.ljust(first), *map(str.rjust, cells, widths)]) for title, *cells in lines
    )
