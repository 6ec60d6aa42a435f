"""The `torch.distributed` backend, in real processes, against Gloo."""
