"""A workload as the input of a batch job."""

import json
from pathlib import Path

from tools.bench.routes import choose_route
from tools.bench.workloads import Group


def write_batch_file(groups: list[Group], path: Path) -> None:
    """A file has no users and no delays: the server takes as many lines as it has room for."""
    jobs = [(job, group.sampling) for group in groups for job in group.jobs]
    with path.open("w") as file:
        for index, (job, sampling) in enumerate(jobs):
            route = choose_route(job.prompt)
            body = route.make_body(job.prompt, job.num_output_tokens, dict(sampling))
            body.pop("stream_options", None)
            print(json.dumps({"custom_id": str(index), "url": route.path, "body": body}), file=file)
