"""Decides what each step runs. Plain integers only: nothing here knows of tensors or devices."""
