"""The runtimes, and the worker processes that they run in."""

# Not in `pool.py`, which imports every backend: each pytest run builds the help.
BACKENDS_HELP = (
    "any of ort (default), trt, tvm, openvino, ort-web, ort-cuda, "
    "a release as in ort==1.17.3, or all"
)
