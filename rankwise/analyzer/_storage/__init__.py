"""Files: the `.bin`/`.idx` format, the files' names, and replacing a folder atomically."""
