"""The general rules. They know only accounts, and each sees the ledger as the ones before it have left it."""
