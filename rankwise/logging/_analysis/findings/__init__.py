"""Why a job is slow: rules claim cells of the ledger, one function prices the claims, reasons refine them."""
