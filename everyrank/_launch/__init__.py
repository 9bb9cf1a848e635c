"""Run functions on ranks.

A ``session`` asks a long-lived ``server``, through ``client``, to start ``rank`` processes. They
serve its numbered calls through a private folder (``job``), and ``relay`` passes on what they
print. ``api.launch`` is a session of one call. Under torchrun, ``joined`` does the work instead.
"""
