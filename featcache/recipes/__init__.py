"""Jobs for well-known datasets, each written against the public surface alone."""

RECIPES = {
    "audio": "featcache.recipes.audio:Audio",
    "av2": "featcache.recipes.av2:Av2",
    "embed": "featcache.recipes.embed:Embed",
    "files": "featcache.recipes.files:Files",
    "kitti": "featcache.recipes.kitti:Kitti",
    "l5kit": "featcache.recipes.l5kit:L5kit",
    "nuplan": "featcache.recipes.nuplan:NuPlan",
    "nuplan-cache": "featcache.recipes.nuplan:NuPlanCache",
    "waymo": "featcache.recipes.waymo:Waymo",
}
