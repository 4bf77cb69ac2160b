"""One node's build, from its options to its report."""
