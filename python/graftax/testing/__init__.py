"""Check transformations, yours as well as graftax's, against the contract in docs/contract.md."""
