"""Trains a small EAGLE head, and a small model for it, to show speculation on real weights."""
