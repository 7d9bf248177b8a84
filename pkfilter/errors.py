"""The errors that a user can cause."""


class PkfilterError(Exception):
    """The base of every error that names a cause in the user's model, data or options."""


class ModelError(PkfilterError, ValueError):
    """The model, or a parameter value, has no meaning."""


class DataError(PkfilterError, ValueError):
    """The data are unreadable, ambiguous or do not fit the model."""


class OptionError(PkfilterError, ValueError):
    """An argument is outside what the call accepts."""
