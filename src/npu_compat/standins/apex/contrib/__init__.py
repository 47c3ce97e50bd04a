"""apex's contributed modules."""
