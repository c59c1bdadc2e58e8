"""A process's life: its place in the job, its device and groups, signals and failure."""
