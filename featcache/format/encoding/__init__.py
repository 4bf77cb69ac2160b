"""Values by the column: many small samples into chunks, and the calls of Arrow that a build makes."""
