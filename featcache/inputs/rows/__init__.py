"""`fc.rows`: the rows of files, tables, datasets and caches, in blocks that are stamped by their content."""
