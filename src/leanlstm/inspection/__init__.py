"""What `inspect` reports."""
