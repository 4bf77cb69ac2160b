"""`workers=0`: the one worker runs on the thread that called the build, and its supervisor in a thread beside it."""
