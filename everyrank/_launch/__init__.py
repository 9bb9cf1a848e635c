"""Run functions on ranks.

A ``supervisor`` asks a long-lived ``server``, through ``client``, to start ``rank`` processes. They
serve its numbered calls through a private folder (``job``), and ``output`` passes on what they
print and show. ``api.launch`` makes one call, and a ``session`` many, which ``magics`` gives to a
notebook. Under torchrun, ``joined`` does the work instead.
"""
