"""nuPlan's maps: found and read without GDAL, and prepared for many queries. Only `city` and `layer` need shapely."""
