"""Tests of the product as a whole: installation, the soak, the fuzzers and the RDMA virtual machine."""
