"""From a ledger to a manifest: its footer, and its rows."""
