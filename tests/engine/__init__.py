"""The C++ tests, in folders that mirror the engine, and the check of its layers."""
