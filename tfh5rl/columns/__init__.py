"""`Column`, the source of one key's rows, and its implementations that do not depend on a file format."""
