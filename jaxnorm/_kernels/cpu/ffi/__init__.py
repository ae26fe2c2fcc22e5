"""The way from XLA into the kernels: its foreign function interface, its thread pool and the operating system."""
