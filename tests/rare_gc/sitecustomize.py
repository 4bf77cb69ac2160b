"""For programs that import torch, of whose start and exit the garbage collector would take two fifths."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
