"""Our own file format, with each reader beside its writer."""
