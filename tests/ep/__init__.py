"""Expert-parallel dispatch and combine, against plain PyTorch."""
