"""Jobs for well-known datasets: ordinary ones, which read their files as the core does. `job/load.py` names them."""
