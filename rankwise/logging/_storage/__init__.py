"""The log format, its writer and its reader. A reader's only product is a `Job`."""
