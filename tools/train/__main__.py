"""Train on the source of Python's standard library, on a GPU if there is one."""

import argparse
from pathlib import Path

import torch

from serve.download import cap_hub_timeout
from tools.train.head import train_head
from tools.train.model import train_model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.train", description=__doc__)
    commands = parser.add_subparsers(required=True)
    model = commands.add_parser("model", help="a small Llama with a tokenizer of its own")
    model.set_defaults(train=train_model)
    model.add_argument("--width", type=int, default=256, help="a multiple of 32")
    model.add_argument("--num-layers", type=int, default=8)
    head = commands.add_parser("head", help="an EAGLE head for a model like Llama or Qwen")
    head.set_defaults(train=train_head)
    head.add_argument("model_path", help="a folder or a Hub id")
    head.add_argument("--num-tokens", type=int, default=200_000, help="of text")
    for command in (model, head):
        command.add_argument("folder", type=Path, help="where to save it")
        command.add_argument("--num-steps", type=int, default=1000)
        command.add_argument("--batch-size", type=int, default=8, help="in windows of 128 tokens")
    arguments = vars(parser.parse_args())
    cap_hub_timeout()
    torch.manual_seed(0)
    arguments.pop("train")(**arguments)


if __name__ == "__main__":
    main()
