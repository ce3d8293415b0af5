"""Every speed trick, and the only uses of torch's private names. `accelerate=False` turns them all off.

A trick wraps the ordinary code, and steps aside for any code that it cannot vouch for.
"""
