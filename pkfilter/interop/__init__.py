"""One subject as a model of the `particles` package."""
