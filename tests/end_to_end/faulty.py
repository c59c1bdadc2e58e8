"""An entry point whose runner computes nothing and fails on command.

A command is a file in the folder $FAULTS, named for the fault and its rank, such as `raise-1`.
"""

import os
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from serve.main import main
from serve.plan import StepResult
from tools.null_runner import ROOMY, NullRunner

STEP_S = 0.02


def is_commanded(fault):
    return Path(os.environ["FAULTS"], f"{fault}-{os.environ.get('RANK', 0)}").exists()


def misbehave():
    if is_commanded("raise"):
        raise RuntimeError("a commanded fault")
    if is_commanded("hang"):
        threading.Event().wait()


def build_runner(config, model_config, folder, device, shard):
    import torch  # after `main` has prepared the process, as in the server
    import torch.distributed as dist

    def all_reduce():
        if shard.group:
            dist.all_reduce(torch.ones(1), group=shard.group)

    class FaultyRunner(NullRunner):
        def launches_quickly(self, plan):
            return False

        def launch(self, plan):
            misbehave()
            all_reduce()
            step = super().launch(plan)
            return step._replace(wait=lambda: StepResult([], {})) if is_commanded("spin") else step

    Path(os.environ["FAULTS"], f"loading-{shard.rank}").touch()
    while is_commanded("linger"):
        misbehave()
        time.sleep(0.05)
    all_reduce()
    capacity = replace(
        ROOMY,
        num_rows=config.max_running_requests or ROOMY.num_rows,
        max_chunk=config.chunked_prefill_size or ROOMY.max_chunk,
    )
    return FaultyRunner(capacity, STEP_S)


if __name__ == "__main__":
    main(build_runner)
