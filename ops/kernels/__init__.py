"""Triton twins of the operations, with the same names and signatures."""
