"""The request table: what the device knows of each row."""

import numpy as np
import torch
from torch import Tensor

from ops.tables import RowTables, SamplingTables
from serve.plan import ADMISSION, Capacity, Records, StepPlan
from serve.request import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_WATCHED_TOKENS
from serve.runner.transfer import upload

MAX_BIASES = MAX_LOGIT_BIASES + MAX_STOP_TOKENS + MAX_WATCHED_TOKENS


class RequestTable:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        num_rows, names = capacity.num_rows, ADMISSION.names or ()
        self._device = device
        self._admissions = zeros(len(names), num_rows)  # each row's record, field by field
        self._biases = zeros(2, num_rows, MAX_BIASES)
        fields = {
            name: values.view(torch.float32) if ADMISSION[name].kind == "f" else values
            for name, values in zip(names, self._admissions, strict=True)
        }
        fields |= {
            "bias_tokens": self._biases[0],
            "bias_values": self._biases[1].view(torch.float32),
        }
        self.settings = SamplingTables(*(fields[name] for name in SamplingTables._fields))
        self.rows = RowTables(
            lengths=fields["length"],
            pages=zeros(num_rows, -(-capacity.max_length // capacity.page_size)),
            tree_tokens=zeros(num_rows, capacity.max_width),
            tree_parents=zeros(num_rows, capacity.max_width),
            history=zeros(capacity.num_pages * capacity.page_size),
        )
        self.top_logprobs, self.num_watched = np.zeros((2, num_rows), np.int32)  # on the host

    def update(self, plan: StepPlan) -> None:
        if len(plan.admissions):
            fields = self._upload_fields(plan.admissions)
            self._admissions[:, fields[0]] = fields
            self.top_logprobs[plan.admissions["row"]] = plan.admissions["top_logprobs"]
            self.num_watched[plan.admissions["row"]] = plan.admissions["num_watched"]
        if len(plan.biases):
            fields = self._upload_fields(plan.biases)
            self._biases[:, fields[0], fields[1]] = fields[2:]
        if len(plan.pages):  # in most steps, so with the fewest kernels: one
            pages = plan.pages
            flat = pages["row"].astype(np.int64) * self.rows.pages.shape[1] + pages["index"]
            both = upload(np.concatenate([flat.view(np.int32), pages["page"]]), self._device)
            self.rows.pages.put_(both[: -len(pages)].view(torch.int64), both[-len(pages) :])

    def _upload_fields(self, records: Records) -> Tensor:
        return upload(records.view(np.int32).reshape(len(records), -1).T.copy(), self._device)
