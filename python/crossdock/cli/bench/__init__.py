"""`crossdock bench`, which times transfers, and `crossdock bench ep`, which times dispatch and combine."""
