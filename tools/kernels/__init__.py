"""Times single kernels on a GPU, against its limits."""
