"""A module for each command, whose `run` takes that command's options."""
