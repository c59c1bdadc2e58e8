"""Models: their configs, their weights, and how they divide among ranks."""
