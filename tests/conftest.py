import os

# The test workers already fill the cores, and the models are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"
