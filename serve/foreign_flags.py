"""SGLang's flags that set nothing here. Each is either reported as not needed, or refused."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple


class Foreign(NamedTuple):
    flags: str  # separated by spaces
    advice: str
    harmless: tuple[str, ...] = ()  # values that ask for what the server does anyway


# These cannot change a result.
HINTS = (
    Foreign(
        "--attention-backend --prefill-attention-backend --decode-attention-backend "
        "--sampling-backend --grammar-backend",
        "implementations are chosen for the device",
    ),
    Foreign(
        "--enable-torch-compile --torch-compile-max-bs", "kernels are fused and run in CUDA graphs"
    ),
    Foreign("--disable-custom-all-reduce --enable-p2p-check", "GPUs always reduce through NCCL"),
    Foreign("--max-prefill-tokens", "--chunked-prefill-size bounds a step's prompt tokens"),
    Foreign(
        "--schedule-policy", "requests run by priority and arrival, and share any common prefix"
    ),
    Foreign("--radix-eviction-policy", "the least recently used pages go first"),
    Foreign("--skip-server-warmup", "start-up runs only the steps that serving depends on"),
    Foreign("--enable-cache-report", "usage always reports cached tokens"),
    Foreign("--decode-log-interval", "a busy server logs its activity every few seconds"),
)
MISSING_FEATURES = (
    Foreign(
        "--dp-size --dp --data-parallel-size",
        "start one server for each replica (--base-gpu-id, --port), behind a router",
        ("1",),
    ),
    Foreign(
        "--enable-dp-attention --attn-dp-size --pp-size --pipeline-parallel-size",
        "split the model with --tp",
        ("1",),
    ),
    Foreign("--nnodes", "give it to torchrun, before -m serve", ("1",)),
    Foreign("--node-rank", "give it to torchrun, before -m serve", ("0",)),
    Foreign("--dist-init-addr --nccl-init-addr", "give torchrun --master-addr and --master-port"),
    Foreign(
        "--speculative-accept-threshold-single --speculative-accept-threshold-acc",
        "leave it out: output always follows the model's own distribution",
        ("1", "1.0"),
    ),
    Foreign(
        "--enable-lora --lora-paths", "merge the adapter into the checkpoint, and serve the result"
    ),
    Foreign(
        "--enable-hierarchical-cache",
        "the prefix cache stays on the device. Enlarge it with --mem-fraction-static",
    ),
    Foreign(
        "--disaggregation-mode",
        "run whole replicas, whose streams advance in every step beside the prompts",
        ("null",),
    ),
)


class _Notice(argparse.Action):
    """Adds a line to `notices`, or stops the launch. Its `const` is the flag's `Foreign`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        value = " ".join(values or ())
        if self.const in HINTS:
            notice = f"{option_string} is not needed: {self.const.advice}"
        elif value in self.const.harmless:
            notice = f"{option_string} {value} is not needed: that is always so"
        else:
            parser.error(f"{option_string} is not supported: {self.const.advice}")
        namespace.notices = [*getattr(namespace, "notices", ()), notice]


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    for foreign in (*HINTS, *MISSING_FEATURES):
        flags = foreign.flags.split()
        parser.add_argument(
            *flags, action=_Notice, nargs="*", const=foreign, help=argparse.SUPPRESS
        )
