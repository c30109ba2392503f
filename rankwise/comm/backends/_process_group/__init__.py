"""The `ProcessGroup` that torch calls, which turns each operation into the primitives of a transport."""
