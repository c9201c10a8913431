"""`backup` and `restore`: one archive of a pool on SQLite, and a new pool from it."""
