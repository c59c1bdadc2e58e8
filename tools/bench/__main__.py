"""Benchmark any OpenAI-compatible server. Run from a checkout: python -m tools.bench COMMAND."""

import argparse
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import uvloop

from tools.bench.batch_file import write_batch_file
from tools.bench.client import BenchError, connect
from tools.bench.drafts import measure_drafts
from tools.bench.features import FEATURES, RUNNABLE, measure_features
from tools.bench.probes import measure_probes
from tools.bench.report import Figures, Report, format_table, read_report
from tools.bench.routes import ROUTES
from tools.bench.run import measure
from tools.bench.shape import SHAPES, write_shape
from tools.bench.suite import LOCKSTEP, SETUPS, run_setup
from tools.bench.workloads import DEFAULTS, Workload, draw

CPU_LEGEND = """columns, each a median over the rounds:
  cpu_us_per_token   the whole run, with reading and tokenizing the requests
  early_us, late_us  the same around a quarter and three quarters of the output
  vs_completions     the first column over that of completions in the same round"""


def shape(options: argparse.Namespace) -> None:
    """Write a model folder with a real model's dimensions, for --load-format dummy."""
    write_shape(options.name, options.folder)


def run(options: argparse.Namespace) -> None:
    """Run workloads against a server, and print the medians over the seeds."""
    workloads = list(dict.fromkeys(options.workloads or DEFAULTS))
    if options.json:
        options.json.touch()  # a bad path should fail before the run

    async def session() -> Report:
        async with connect(options.url, options.api_key) as client:
            return await measure(client, workloads, options.seeds, options.label)

    report = uvloop.run(session())
    print(format_table(report.medians()))
    if options.json:
        report.write(options.json)


def suite(options: argparse.Namespace) -> None:
    """Launch a server for each setup in turn, and run its workloads."""
    options.folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.only:
        print(f"Setup: {name}", flush=True)
        log = options.folder / f"{name}.log"
        try:
            report = run_setup(SETUPS[name], options.command, options.seeds, options.label, log)
        except BenchError as error:
            print(error, file=sys.stderr)
            failed.append(name)
        else:
            print(format_table(report.medians()), flush=True)
            report.write(options.folder / f"{name}.json")
    if failed:
        raise BenchError(f"these setups failed: {', '.join(failed)}")


def batch(options: argparse.Namespace) -> None:
    """Write a workload's requests as a file for --batch-input."""
    write_batch_file(draw(options.workload, options.seed), options.file)


def drafts(options: argparse.Namespace) -> None:
    """Time code editing, extraction and chat on a trained model, and count accepted drafts."""

    async def session() -> dict[str, Figures]:
        key = options.api_key
        async with connect(options.url, key) as ours, connect(options.baseline, key) as baseline:
            return await measure_drafts(ours, baseline)

    print(format_table(uvloop.run(session())))


def plot(options: argparse.Namespace) -> None:
    """Draw the JSON files of two or more runs side by side."""
    try:
        from tools.bench.plot import plot
    except ModuleNotFoundError as error:
        raise BenchError(f"{error}; install it with: pip install '.[bench]'") from error
    plot([read_report(path) for path in options.reports], options.output)


def cpu(options: argparse.Namespace) -> None:
    """Measure Lockstep's CPU time per streamed token, with a runner that computes nothing."""
    from tools.bench.cpu import measure_cpu  # only this command needs Lockstep
    from tools.bench.null_server import null_server

    with null_server(options.step_ms) as server:
        for count in options.streams:
            rows = measure_cpu(server, options.routes, count, options.tokens, options.rounds)
            print(f"Streams: {count}\n{format_table(uvloop.run(rows))}", flush=True)


def features(options: argparse.Namespace) -> None:
    """Measure what features and extreme loads cost Lockstep's CPU, with the same runner."""
    from tools.bench.null_server import null_server

    with null_server(options.step_ms) as server:
        print(format_table(uvloop.run(measure_features(server, options.only, options.rounds))))


def probes(options: argparse.Namespace) -> None:
    """Measure how long /health waits under those loads."""
    from tools.bench.null_server import null_server

    with null_server(options.step_ms) as server:
        print(format_table(uvloop.run(measure_probes(server.url, options.only, options.rounds))))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _workload(name: str) -> Workload:
    if name not in RUNNABLE:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(RUNNABLE)}")
    return RUNNABLE[name]


def _url(text: str) -> str:
    if not text.startswith(("http://", "https://")) or text.rstrip("/").count("/") > 2:
        raise argparse.ArgumentTypeError(f"expected http://HOST:PORT, got {text!r}")
    return text


def _add_server_options(option: Callable[..., object]) -> None:
    option("--url", type=_url, default="http://127.0.0.1:30000", help="default: %(default)s")
    option("--api-key", help="the server's bearer token, if it has one")


def _add_report_options(option: Callable[..., object]) -> None:
    option(
        "--seeds",
        nargs="+",
        type=int,
        default=[0, 1, 2],
        help="default: 0 1 2; a server keeps the prompts of a seed in its cache, so use new ones",
    )
    option("--label", default="Lockstep", help="the server's name in plots (default: %(default)s)")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], None], epilog: str = "") -> Callable:
        subparser = commands.add_parser(
            action.__name__,
            help=action.__doc__,
            description=action.__doc__,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(action=action)
        return subparser.add_argument

    option = command(shape)
    option("name", choices=SHAPES)
    option("folder", type=Path)

    option = command(run, _list_workloads(RUNNABLE))
    option("workloads", nargs="*", type=_workload, help="default: those marked * below")
    _add_server_options(option)
    _add_report_options(option)
    option("--json", type=Path, help="also write every run's figures to this file")

    option = command(suite)
    option("folder", type=Path, help="for each setup's figures and its server's log")
    option("--only", nargs="+", choices=SETUPS, default=list(SETUPS), help="default: all")
    option("--command", default=LOCKSTEP, help="that launches the server (default: %(default)s)")
    _add_report_options(option)

    option = command(batch, _list_workloads(RUNNABLE))
    option("workload", type=_workload)
    option("file", type=Path)
    option("--seed", type=int, default=0, help="default: %(default)s")

    option = command(drafts)
    option("baseline", type=_url, help="a server of the same model without speculation")
    _add_server_options(option)

    option = command(plot)
    option("reports", nargs="+", type=Path, help="files from suite, or from run --json")
    option("-o", "--output", type=Path, default="bench.png", help="default: %(default)s")

    option = command(cpu, CPU_LEGEND)
    option("--routes", nargs="+", choices=ROUTES, default=list(ROUTES), help="default: all")
    option("--streams", nargs="+", type=_count, default=[1, 512], help="default: 1 512")
    option("--tokens", type=_count, default=512, help="of each stream (default: %(default)s)")
    _add_null_server_options(option)

    for action in (features, probes):
        option = command(action, _list_workloads(FEATURES))
        option("--only", nargs="+", choices=FEATURES, default=list(FEATURES), help="default: all")
        _add_null_server_options(option)
    return parser


def _list_workloads(table: Mapping[str, Workload]) -> str:
    menu = [f"{'* ' if w in DEFAULTS else '  '}{name:13}{w.__doc__}" for name, w in table.items()]
    return "\n".join(["workloads:", *menu])


def _add_null_server_options(option: Callable[..., object]) -> None:
    option("--rounds", type=_count, default=3, help="default: %(default)s")
    option(
        "--step-ms",
        type=_count,
        default=20,
        help="default: %(default)s; if too short, tokens share events and so look cheaper",
    )


def main(arguments: Sequence[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # each stream is a socket, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        options.action(options)
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
