"""crossdock.deep_ep, against plain PyTorch.

The folder is not called deep_ep, because tests/ is on sys.path, and would then shadow `import deep_ep`.
"""
