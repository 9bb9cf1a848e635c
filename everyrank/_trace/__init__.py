"""See what a process communicates, and where its time goes.

``hooks`` catches each operation, ``sites`` finds its line, and the ``call_log`` numbers it. A
``recorder`` keeps the operations, and what a ``sampler`` sees, for a ``timeline``.
"""
