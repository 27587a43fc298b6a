"""Numba kernels for the CPU, and the programs that call them. Nothing here imports torch."""
