"""Preparing recorded rollouts for training: statistics, balancing, mixing, cleaning, checking and drawing."""
