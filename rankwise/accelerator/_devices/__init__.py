"""One module for each kind of device. A new one goes here, and into `_BUILT_IN` in `_selection.py`."""
