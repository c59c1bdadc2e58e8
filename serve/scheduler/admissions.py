"""What a plan tells the device of the requests that take a row."""

import math
from operator import itemgetter

import numpy as np
from msgspec.structs import asdict

from serve.plan import ADMISSION, BIAS, Records
from serve.scheduler.sequence import Seat

_pick_fields = itemgetter(*ADMISSION.names or ())


class Admissions:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self._settings: list[tuple[float, ...]] = []
        self._biases: list[Records] = []

    def add(self, seat: Seat) -> None:
        sequence = seat.sequence
        sampling, prompt_length = sequence.request.sampling, len(sequence.request.prompt)
        stops = sampling.stop_tokens if sampling.min_tokens else ()
        settings = asdict(sampling) | {
            "row": seat.row,
            "length": seat.length,
            "prompt_length": prompt_length,
            "min_length": prompt_length + sampling.min_tokens,
            "key_low": sequence.key % 2**32 - 2**31,
            "key_high": sequence.key // 2**32 - 2**31,
            "top_logprobs": -1 if sampling.top_logprobs is None else sampling.top_logprobs,
            "num_biases": len(sampling.logit_bias),
            "num_stops": len(stops),
            "num_watched": len(sampling.watched_tokens),
        }
        self.rows.append(seat.row)
        self._settings.append(_pick_fields(settings))
        if tokens := [*sampling.logit_bias, *stops, *sampling.watched_tokens]:
            values = [*sampling.logit_bias.values(), *[-math.inf] * len(stops)]
            self._biases.append(_list_biases(seat.row, tokens, values))

    @property
    def settings(self) -> Records:
        return np.array(self._settings, ADMISSION)

    @property
    def biases(self) -> Records:
        return np.concatenate(self._biases) if self._biases else np.empty(0, BIAS)


def _list_biases(row: int, tokens: list[int], values: list[float]) -> Records:
    """The tokens past the last value get none."""
    biases = np.zeros(len(tokens), BIAS)
    biases["row"], biases["index"], biases["token"] = row, np.arange(len(tokens)), tokens
    biases["value"][: len(values)] = values
    return biases
