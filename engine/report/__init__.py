"""The pages, drawn from plain data, and the parts of a run's verdict that all tasks share."""
