"""What turns the kernels' Python into vector code: a SIMD value, loops over it, and Numba's view of a call."""
