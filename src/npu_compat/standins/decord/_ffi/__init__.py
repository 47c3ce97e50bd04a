"""Only here because programs import the exceptions from it."""
