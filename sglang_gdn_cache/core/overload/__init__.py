"""Which requests are held back when the contexts in use outgrow the memory.

Times are seconds on the `Clock` port, which gives every rank the same ones.
"""
