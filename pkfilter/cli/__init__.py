"""The `pkfilter` command."""
