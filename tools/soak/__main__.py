"""Soak a server in mixed traffic. Run from a checkout: python -m tools.soak [-- SERVER FLAGS].

Exits with status 1 on a wrong answer, a lost request, a leaked page or growing memory.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import transformers
import uvloop

from tools.soak.reference import Reference, save_random_model
from tools.soak.run import judge, soak
from tools.soak.server import launch_server


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.soak", description=__doc__)
    option = parser.add_argument
    option("--minutes", type=float, default=20, help="default: %(default)s")
    option("--users", type=int, default=32, help="requests at a time (default: %(default)s)")
    option("--seed", type=int, default=0, help="of the traffic (default: %(default)s)")
    option("--model", help="a folder or Hub id (default: a random model, or the one at --url)")
    option("--checks", type=int, default=1000, help="answers to check (default: %(default)s)")
    option("--reference-device", default="cpu", help="for Transformers (default: %(default)s)")
    option("--max-growth", type=float, default=32, help="MiB of memory (default: %(default)s)")

    option = parser.add_argument_group("to launch a server").add_argument
    option("--ranks", type=int, default=2, help="default: %(default)s")
    option("--device", choices=("cpu", "cuda"), default="cpu", help="cpu computes in float32")
    option("--module", default="serve", help="the entry point (default: %(default)s)")
    option("flags", nargs="*", help="more flags for the server, after --")

    option = parser.add_argument_group("to use a running server").add_argument
    option("--url", help="http://HOST:PORT; its key is read from $LOCKSTEP_API_KEY")
    option("--pid", type=int, help="of its torchrun; without it, memory is not measured")
    return parser


def _launch(options: argparse.Namespace, stack: ExitStack) -> tuple[str, int]:
    folder = Path(stack.enter_context(TemporaryDirectory()))
    model = options.model or folder
    if not options.model:
        save_random_model(folder)
    elif Path(model).exists():
        model = Path(model).resolve()  # the server runs in another directory
    flags = [f"--model-path={model}", f"--device={options.device}"]
    flags += ["--dtype=float32"] if options.device == "cpu" else []
    server = launch_server(options.module, options.ranks, flags + options.flags, folder / "status")
    return stack.enter_context(server)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _build_parser().parse_args(arguments)
    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        url, pid = (options.url, options.pid) if options.url else _launch(options, stack)
        outcome = uvloop.run(
            soak(url, pid, 60 * options.minutes, options.users, options.checks, options.seed)
        )
        model_path, dtype = options.model or outcome.info["model_path"], outcome.info["dtype"]
        reference = Reference(model_path, dtype, options.reference_device)
        has_passed = judge(outcome, reference, options.max_growth)
    print("PASSED" if has_passed else "FAILED")
    return int(not has_passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")
