"""The pipeline that turns sampled windows into batches, within a memory budget."""
