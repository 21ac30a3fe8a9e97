"""What a worker offers: a `Service`, and what it puts around a handler."""
