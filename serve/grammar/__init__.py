"""Constrained output: from what a request asks for to a grammar, and from that to token masks."""
