"""Every use of private PyTorch. A test in ``tests/torch_contracts`` fails when one changes."""
