"""featcache beside other stores of training samples. Nothing heavy is imported here: start-up time is measured."""
