"""Arrays as users pass them: reading, checking, dtypes and sharding. Nothing here is about normalization."""
