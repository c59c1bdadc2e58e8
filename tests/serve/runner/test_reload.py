"""Replacing the weights of a running engine."""

import asyncio
import json
import re
import shutil
import threading
import time
from array import array

import pytest
import torch

from model.weights import Weights
from serve.request import Request
from tests.graphs import simulate_graphs
from tests.models import save_model, worst_error
from tests.offline import CPU, Offline, Reply, greedy, random_prompts

(PROMPT,) = random_prompts([40])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    before, after = save_model(old, "qwen2"), save_model(new, "qwen2")
    for weight in after.parameters():
        weight += 0.03 * torch.randn_like(weight)
    shutil.rmtree(new)
    after.save_pretrained(new)
    return old, before, new, after


def submit(engine, max_tokens=8):
    reply = Reply(PROMPT)
    engine.submit([Request(array("i", PROMPT), greedy(max_tokens), reply.add)])
    return reply


async def wait_for_tokens(reply):
    while not reply.tokens:
        await asyncio.sleep(0)


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_each_request_has_one_set_of_weights(saved, device, monkeypatch, num_ranks):
    old, before, new, after = saved
    device = device if num_ranks == 1 else CPU
    if device == CPU:
        simulate_graphs(monkeypatch)

    async def scenario(engine):
        await wait_for_tokens(running := submit(engine, 30))
        update = asyncio.create_task(engine.update_weights(new, abort_all=False))
        await asyncio.sleep(0)
        return running, submit(engine), await update

    running, later, failure = Offline(old, device, num_ranks=num_ranks).run(scenario)

    assert (failure, len(running.tokens), later.num_cached_tokens) == (None, 30, 0)
    assert max(worst_error(before, running), worst_error(after, later)) < 1e-3
    assert worst_error(before, later) > 0.1


@pytest.mark.parametrize("abort_all", [False, True])
def test_a_paused_request_goes_on_with_the_new_weights_or_is_aborted(saved, abort_all):
    old, _, new, after = saved

    async def scenario(engine):
        await wait_for_tokens(reply := submit(engine, 30))
        engine.pause()
        assert await engine.update_weights(new, abort_all) is None
        num_old = len(reply.tokens)
        await asyncio.sleep(0.05)
        assert engine.is_idle and len(reply.tokens) == num_old < 30
        engine.resume()
        return reply, num_old

    reply, num_old = Offline(old).run(scenario)

    assert reply.finish.reason == ("abort" if abort_all else "length")
    if not abort_all:
        rest = Reply(
            PROMPT + reply.tokens[:num_old], reply.tokens[num_old:], reply.logprobs[num_old:]
        )
        assert worst_error(after, rest) < 1e-3


def test_the_reply_waits_for_the_slowest_rank(saved, monkeypatch):
    engine, load, loaded = Offline(saved[0], num_ranks=2), Weights.load, []

    def load_slowly_on_a_follower(weights, *args, **options):
        time.sleep(0 if threading.current_thread().name.startswith("worker") else 0.3)
        loaded.append(load(weights, *args, **options))

    async def scenario(engine):
        return await engine.update_weights(saved[2], abort_all=False), len(loaded)

    monkeypatch.setattr(Weights, "load", load_slowly_on_a_follower)
    assert engine.run(scenario) == (None, 2)


def cut_short(folder, model):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def drop_a_tensor(folder, model):
    model.save_pretrained(folder, state_dict=dict(list(model.state_dict().items())[:-1]))


def diverge(folder, model):
    tensors = model.state_dict()
    tensors["lm_head.weight"] = tensors["lm_head.weight"].log()
    model.save_pretrained(folder, state_dict=tensors)


def write_no_heads(folder, model):
    fields = json.loads((folder / "config.json").read_text()) | {"num_attention_heads": 0}
    (folder / "config.json").write_text(json.dumps(fields))


def change_the_rotation(folder, model):
    fields = json.loads((folder / "config.json").read_text())
    fields["rope_parameters"]["rope_theta"] = 77.0
    (folder / "config.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "cannot read"),
        (drop_a_tensor, "lm_head.weight is missing"),
        (change_the_rotation, "rope_parameters must stay the same"),
        (diverge, "lm_head.weight has values that are not finite"),
        (write_no_heads, "cannot use|not valid"),
        (lambda folder, _: shutil.rmtree(folder), "has neither"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_weights_serving(saved, tmp_path, spoil, message):
    old, before, new, after = saved
    spoil(bad := shutil.copytree(new, tmp_path / "bad"), after)

    async def scenario(engine):
        return await engine.update_weights(bad, abort_all=False), submit(engine)

    failure, reply = Offline(old, num_ranks=2).run(scenario)

    assert re.search(message, failure)
    assert worst_error(before, reply) < 1e-3
