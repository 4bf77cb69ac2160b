"""From a manifest to samples: the Dataset and its views."""
