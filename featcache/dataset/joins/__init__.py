"""`fc.join`: matching the rows of several Datasets by key, and reading them as one."""
