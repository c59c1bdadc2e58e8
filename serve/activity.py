"""The log line of a busy server."""

import asyncio
import logging

from serve.scheduler.scheduler import Scheduler

INTERVAL_S = 5.0

log = logging.getLogger(__name__)


async def keep_reporting(scheduler: Scheduler) -> None:
    while True:
        await asyncio.sleep(INTERVAL_S)
        report(scheduler)


def report(scheduler: Scheduler) -> None:
    """Renew the rates, which /metrics shows too, and log them unless nothing has happened."""
    rates = scheduler.stats.close_window()
    if rates.prompt_tokens_per_s or rates.output_tokens_per_s or scheduler.num_running:
        drafts = (
            f". Drafts: {rates.accept_rate:.0%} accepted, {rates.accept_length:.2f} tokens/step"
        )
        log.info(
            "Tokens/s: %.1f prompt, %.1f output. Cache hits: %.0f%%. "
            "Requests: %d running, %d waiting. KV pool: %.0f%% used%s",
            rates.prompt_tokens_per_s,
            rates.output_tokens_per_s,
            100 * rates.cache_hit_rate,
            scheduler.num_running,
            scheduler.num_waiting,
            100 * (1 - scheduler.pool.num_available / scheduler.capacity.num_pages),
            drafts if scheduler.stats.num_drafts else "",
        )
