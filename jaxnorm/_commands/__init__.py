"""What `python -m jaxnorm` runs."""
