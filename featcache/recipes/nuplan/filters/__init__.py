"""The devkit's ScenarioFilter and ScenarioMapping: which scenarios to build, and the frames that each spans."""
