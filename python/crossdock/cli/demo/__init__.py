"""`crossdock demo`, which prefills a prompt in some processes and decodes it in others.

Only `command`, `config` and `results` can be imported without torch and transformers.
"""
