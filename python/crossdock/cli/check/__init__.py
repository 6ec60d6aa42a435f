"""`crossdock check`, which tries every transport between two hosts and compares every byte."""
