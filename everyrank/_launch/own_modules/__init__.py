"""Make the reader's own modules in a rank what they are in the caller.

A rank imports such a module itself, so that it registers its operators and opens its files, but
from the text that the caller imported (``imported``, ``mirror``). It then sends the caller an
``outline`` of the module's variables, and gets back the ``changes`` that make them the caller's.
A variable that is derived from the rank (``per_rank``) stays, unless the caller has set it.

Since the rank asks, a module that no rank imports is never pickled.
"""
