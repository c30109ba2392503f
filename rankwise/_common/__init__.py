"""Small helpers that several packages share. They import nothing else of ours."""
