"""Several workers at once: local ones, a group that meets through a store, or replicas."""
