"""Tests of crossdock.weights."""
