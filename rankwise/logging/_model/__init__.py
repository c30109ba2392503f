"""The data that the other layers pass around: records, settings, the job and the summary."""
