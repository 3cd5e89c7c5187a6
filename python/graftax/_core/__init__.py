"""What every transformation is made of. Each room imports only from those before it.

The modules here hold what all rooms share: types, errors, safe arithmetic and lining trees up.
Then `state` declares and starts a state's fields, `kernel` maps a formula over trees, and
`factory` turns both into a transformation whose arguments are checked and remembered.
"""
