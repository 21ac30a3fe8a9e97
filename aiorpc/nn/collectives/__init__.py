"""torch's process groups on workers, which fail together when one member does."""
