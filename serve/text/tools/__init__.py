"""The formats in which models call tools. Each has a file, and a line in `formats.py`."""
