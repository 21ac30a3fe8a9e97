"""What a user can see of a worker when something goes wrong."""
