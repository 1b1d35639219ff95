"""See `pyfunc`."""
