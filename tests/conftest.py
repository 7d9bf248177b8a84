import os

os.environ.setdefault("PKFILTER_PROGRESS", "0")
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
