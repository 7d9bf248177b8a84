"""The four levels of a model, as symbols."""
