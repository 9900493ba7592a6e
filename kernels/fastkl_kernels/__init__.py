"""fastkl's Triton kernels. Only `fastkl.ops` uses them."""
