"""Generic code that does not depend on rollouts."""
