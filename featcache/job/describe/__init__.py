"""Values as texts that can be compared between runs."""
