"""Turns a model's source into a plan: the driver, its passes, the planner and calibration."""
