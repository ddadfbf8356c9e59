"""The compiler turns a model's source into a plan, by a driver, passes and a planner."""
