"""The code that runs without Python's lock. numba compiles it, so installing needs no compiler.

It knows no Python object. An address is a plain integer, and a failure is a negative status.
"""
