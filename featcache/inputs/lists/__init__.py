"""Reading a list of inputs from a file, in whichever form it was saved."""
