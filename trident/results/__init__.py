"""Statistics over a sweep's records. Only the standard library is imported, so `status` is fast."""
