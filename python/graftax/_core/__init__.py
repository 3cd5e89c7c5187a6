"""What every transformation is made of.

`leafwise` maps a formula over trees, `recipe` records and checks a factory's arguments, and
`slots` declares what each field of a state is.
"""
