"""The filters on a CUDA card: the same kernels as on the CPU, with one thread for each piece of a job."""
