"""An entry point that drafts trees of the tokens 1 and 2, and records each rank's view of them."""

import os
from pathlib import Path

import torch

from serve.main import main
from serve.runner.build import build_runner
from tests.end_to_end.one_card import share_one_card


class BinaryDrafter:
    max_width = 7

    def propose(self, rows, tables):
        tree = rows.new_tensor([[1, 2, 1, 2, 1, 2], [0, 0, 1, 1, 2, 2]])
        return tree[:, None].repeat(1, len(rows), 1)


def build_recording_runner(config, model, folder, device, shard):
    runner = build_runner(config, model, folder, device, shard, BinaryDrafter())
    record = Path(os.environ["RECORDS"], str(shard.rank)).open("w", buffering=1)  # noqa: SIM115
    launch = runner.launch

    def launch_and_record(plan):
        step = launch(plan)
        print([step.wait().tokens, runner.table.rows.lengths.tolist()], file=record)
        return step

    runner.launch = launch_and_record
    return runner


if __name__ == "__main__":
    if torch.cuda.is_available():
        share_one_card()
    main(build_recording_runner)
