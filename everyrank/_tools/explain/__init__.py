"""Explain a hang afterwards, from PyTorch's Flight Recorder dumps. This needs no PyTorch.

``files`` reads them, ``waits`` follows the waits in them to their root, and ``wording`` says it.
"""
