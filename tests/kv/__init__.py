"""Tests of crossdock.kv."""
