"""The API in one process, the command line and the examples."""
