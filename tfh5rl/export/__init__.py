"""Writing rollouts in our format and those of other libraries."""
