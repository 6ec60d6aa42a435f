"""The product as a whole: installed, soaked, fuzzed, and in a virtual machine."""
