"""Confirms on real cards what could otherwise only be emulated."""
