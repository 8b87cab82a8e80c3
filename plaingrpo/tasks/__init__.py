"""A run's tasks: rows of data together with their rewards and environment. And the built-in ones."""
