"""General-purpose helpers: errors, atomic writes, caches, hashing, prefetching and hub access."""
