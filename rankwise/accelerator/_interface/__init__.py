"""The `Accelerator` base class, which has a default for nearly everything."""
