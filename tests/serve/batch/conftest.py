"""Batch jobs on a real engine and scheduler, over a runner that computes nothing."""

import asyncio
from dataclasses import replace

import pytest
import torch
import uvloop

from serve.api.sampling import SamplingDefaults
from serve.api.served import ServedModel
from serve.batch.files import open_files
from serve.batch.run import BatchRun
from serve.channel import Channel
from serve.config import Config
from serve.download import find_folders
from serve.engine import Engine
from serve.loop import run_steps
from serve.plan import Capacity
from serve.scheduler.scheduler import Scheduler
from serve.text.tokenizer import load_tokenizer
from serve.worker import Worker
from tools.null_runner import NullRunner

CAPACITY = Capacity(num_rows=4, num_pages=256, page_size=16, max_length=512, max_chunk=256)


class WatchedEngine(Engine):
    def __init__(self, scheduler, max_queued_requests, on_step):
        super().__init__(scheduler, max_queued_requests=max_queued_requests)
        self.is_stopping = False
        self._on_step = on_step

    def commit(self, result):
        super().commit(result)
        self._on_step(self)


class Batch:
    def __init__(self, folder, tokenizer):
        self.input, self.output = folder / "requests.jsonl", folder / "results.jsonl"
        self._tokenizer = tokenizer

    def open(self, **options):
        config = Config(batch_input=str(self.input), batch_output=str(self.output))
        return open_files(replace(config, **options))

    def run(self, on_step=lambda engine: None, max_queued_requests=None, **options):
        runner = NullRunner(CAPACITY)
        engine = WatchedEngine(Scheduler(CAPACITY, runner.costs), max_queued_requests, on_step)
        files = self.open(**options)
        try:
            uvloop.run(self._run(files, engine, runner))
        finally:
            files.close()

    async def _run(self, files, engine, runner):
        model = ServedModel("smol", "root", engine, self._tokenizer, 49152, SamplingDefaults())
        device = torch.device("cpu")
        worker = Worker(device)
        channel = Channel(None, None, device, worker)
        steps = asyncio.create_task(run_steps(engine, channel, runner, worker, 2))
        try:
            await asyncio.wait_for(BatchRun(files, model, lambda: engine.is_stopping).run(), 60)
        finally:
            engine.drain()
            await steps


@pytest.fixture(scope="session")
def tokenizer():
    folders = find_folders(Config(load_format="dummy"), may_download=True)
    return load_tokenizer(folders.tokenizer, trust_remote_code=False)


@pytest.fixture
def batch(tmp_path, tokenizer):
    return Batch(tmp_path, tokenizer)
