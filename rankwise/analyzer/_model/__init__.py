"""Plain data: the description of an analysis, the scores that it produces, and its errors."""
