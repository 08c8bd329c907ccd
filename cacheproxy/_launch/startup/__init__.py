"""A folder for a command's ``PYTHONPATH``. Any module here could hide one of the command's own."""
