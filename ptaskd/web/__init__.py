"""The dashboard: pages that a server of its own renders from the store. It is never part of a pool's processes."""
