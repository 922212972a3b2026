"""The libraries, inputs and DataFrames of the BLAS study. See docs/blas.md.

Workers that have only NumPy import `operations` and `kernels`, so nothing is imported here.
"""
