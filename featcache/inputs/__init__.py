"""From inputs as people give them to ordered, named and stamped ones."""
