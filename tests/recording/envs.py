"""Small Gymnasium envs whose values identify their episode and step."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

AUTORESET_MODES = list(AutoresetMode)


class CounterEnv(gymnasium.Env):
    """Observes `[seed, episode, t]` in an array that it reuses. Even episodes terminate, and odd ones truncate."""

    observation_space, action_space = spaces.Box(0, 1e6, (3,)), spaces.Discrete(3)

    def __init__(self, length=None, infos=lambda t: {}, render_mode=None):
        self.length, self.infos, self.render_mode = length, infos, render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
        self.state = np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = (self.state[0], self.state[1] + 1, 0) if seed is None else (seed, 0, 0)
        return self.state, self.infos(0)

    def step(self, action):
        self.state[2] += 1
        seed, episode, t = self.state.astype(int).tolist()
        is_done = t == (self.length or seed + 2)
        return self.state, float(action), is_done and episode % 2 == 0, is_done and episode % 2 == 1, self.infos(t)

    def render(self):
        return np.full((8, 8, 3), 50 * self.state[2], np.uint8)


class RandomEnv(gymnasium.Env):
    """Has episodes of three random observations, and stores its observations and actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.actions = [], []

    def reset(self, *, seed=None, options=None):
        self.observations, self.actions = [self.observation_space.sample()], []
        return self.observations[0], {}

    def step(self, action):
        self.observations.append(self.observation_space.sample())
        self.actions.append(action)
        return self.observations[-1], 1.0, len(self.actions) == 3, False, {}


def make_counter_envs(count, mode=AutoresetMode.NEXT_STEP, **options):
    return SyncVectorEnv([lambda: CounterEnv(**options)] * count, autoreset_mode=mode)
