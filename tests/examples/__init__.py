"""The programs in examples/. Those that need ranks or a C++ build are run with their packages' tests."""
