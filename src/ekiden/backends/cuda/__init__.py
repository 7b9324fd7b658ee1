"""The CUDA back end: matrix products in PyTorch, and the rest in Triton kernels.

With TRITON_INTERPRET=1, the same code runs on CPU tensors through Triton's interpreter.
"""
