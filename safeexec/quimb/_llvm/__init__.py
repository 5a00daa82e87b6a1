"""Building kernels with LLVM, and keeping them."""
