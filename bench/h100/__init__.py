"""Compile for an H100 without one, and compare the programs' memory traffic with Flax's."""
