"""One function per operation: plain torch here, and its Triton twin in `ops.kernels`."""
