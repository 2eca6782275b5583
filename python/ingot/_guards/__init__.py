"""Guards: which Python values a trace has read, and a quick test that they are still the same.

`watch` notes what the traced code touches, `reads` turns that into paths from named roots, and `guard` checks those.
"""
