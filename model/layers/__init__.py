"""The blocks that model families are built from."""
