"""What can be told of the user's values: above all, texts that can be compared between runs."""
