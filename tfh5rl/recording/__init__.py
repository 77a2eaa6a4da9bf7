"""Writing rollouts: the recorder, the replay buffer and the Gymnasium wrapper."""
