"""Jobs for well-known datasets, each written against the public surface alone. `builder/loading.py` names them."""
