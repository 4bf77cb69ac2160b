"""nuPlan's maps: found and read without GDAL, and prepared for many queries. `root` imports no shapely."""
