"""The public functions. Each checks its arguments and gives jobs to a device."""
