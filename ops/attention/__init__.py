"""Attention over paged KV for one ragged step: planned on the host, then run in every layer."""
