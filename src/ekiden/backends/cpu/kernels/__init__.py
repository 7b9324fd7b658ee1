"""Numba source, imported only when the cache of compiled code misses.

A kernel is a function of (task, scratch, *arguments). Tasks write disjoint outputs, and each
output is summed in an order that depends on the model's shape and absolute positions alone. That
is what makes results bit-identical in any batch, at any thread count.
"""
