"""The native features that read the map. Each is a class of its settings, whose `compute` gives one sample's."""
