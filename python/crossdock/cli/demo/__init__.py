"""What `crossdock demo` runs. It needs torch and transformers."""
