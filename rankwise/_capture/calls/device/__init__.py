"""Times calls on a device that runs behind its host, using events on its streams."""
