"""An entry point that drafts whatever it costs, and records each rank's view of every step."""

import os
from pathlib import Path

import torch

from serve.main import main
from serve.runner.build import build_runner
from serve.scheduler.drafts import DraftPolicy
from tests.drafter import draft_at_random
from tests.end_to_end.one_card import share_one_card


def build_recording_runner(config, model, folder, device, shard):
    runner = build_runner(config, model, folder, device, shard)
    record = Path(os.environ["RECORDS"], str(shard.rank)).open("w", buffering=1)  # noqa: SIM115
    launch = runner.launch

    def launch_and_record(plan):
        step = launch(plan)
        tokens, widths = step.wait().tokens, plan.rows["width"][: plan.num_streams].tolist()
        nodes = runner.sampler.accepted[: sum(widths), 0].tolist()
        lengths = runner.table.rows.lengths.tolist()
        print([tokens, widths, len(plan.tokens), nodes, lengths], file=record)
        return step

    runner.launch = launch_and_record
    return runner


if __name__ == "__main__":
    if torch.cuda.is_available():
        share_one_card()
    DraftPolicy.choose = draft_at_random
    main(build_recording_runner)
