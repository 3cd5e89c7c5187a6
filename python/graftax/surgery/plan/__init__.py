"""In: two `Layout`s and a `Change`. Out: a `Program`, and what it loses, converts and risks.

`pairing` says which old unit hands over to which new one. `others` assigns counts and global
values, and `slots` the rest, with `pieces` taking one slot through a change. `storage` turns the
result into leaves. `losses` and `forecast` judge it, and `summary` puts it into words.
"""
