"""`--limit`: a build of the first samples only."""
