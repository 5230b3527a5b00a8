"""The store of a table whose rows are found by any int64 key, and exist only once they have been trained."""
