"""What the builders must give, worked out one step at a time on episodes that are dicts of arrays."""

import functools

import numpy as np


def count_steps(episode):
    return len(episode["actions"])


def select_observation_keys(keys):
    return [key for key in keys if key.startswith("observations")]


def has_row(episode, key, row):
    return 0 <= row < len(episode[key])


def get_padded_row(episode, key, row):
    rows = episode[key]
    if has_row(episode, key, row):
        return rows[row]
    return np.zeros_like(rows[0]) if key == "rewards" else rows[0 if row < 0 else -1]


def map_rows(function, rows):
    return np.array([function(row) for row in rows] if isinstance(rows, list) else function(rows))


def count_usable_steps(episode, keys):
    has_final = all(has_row(episode, key, count_steps(episode)) for key in select_observation_keys(keys))
    return count_steps(episode) - (not episode["terminated"] and not has_final)


def compute_flags(episode, rows, steps):
    return {
        "mask": np.array([row < steps for row in rows]),
        "done": np.array([row + 1 >= steps for row in rows]),
        "terminated": np.array([row + 1 >= steps and episode["terminated"] for row in rows]),
    }


def is_padded(example):
    return any(not np.all(mask) for key, mask in example.items() if key.startswith("mask"))


def stack_examples(examples):
    if examples and isinstance(examples[0], tuple):
        return tuple(stack_examples(list(part)) for part in zip(*examples, strict=True))
    return {key: np.stack([example[key] for example in examples]) for key in examples[0]} if examples else None


def make_window(episode, keys, start, horizon, stride=1, offsets=None):
    rows = list(range(start, start + horizon * stride, stride))
    example = compute_flags(episode, rows, count_steps(episode))
    for key in keys:
        key_rows = (start + np.array(offsets[key])).tolist() if key in (offsets or {}) else rows
        example[key] = map_rows(lambda row, key=key: get_padded_row(episode, key, row), key_rows)
        if key in (offsets or {}):
            example[f"mask/{key}"] = map_rows(lambda row, key=key: has_row(episode, key, row), key_rows)
    return example


def windows(episodes, horizon, keys, offsets=None, edge="pad", shift=1, stride=1):
    examples = [
        make_window(episode, keys, start, horizon, stride, offsets)
        for episode in episodes
        for start in range(0, count_steps(episode), shift)
    ]
    return stack_examples([example for example in examples if edge == "pad" or not is_padded(example)])


def dynamics(episodes, horizon, outputs, edge="pad"):
    examples = []
    for episode in episodes:
        steps = count_usable_steps(episode, episode)
        for start in range(steps):
            rows = list(range(start, start + horizon))
            inputs = {key: episode[key][start] for key in select_observation_keys(episode)}
            inputs["actions"] = np.array([get_padded_row(episode, "actions", row) for row in rows])
            future = compute_flags(episode, rows, steps)
            for key in outputs:
                is_state = key.startswith("observations") or has_row(episode, key, count_steps(episode))
                future[key] = np.array([get_padded_row(episode, key, row + is_state) for row in rows])
                if is_state:
                    future[f"mask/{key}"] = np.array([row < steps and has_row(episode, key, row + 1) for row in rows])
            if edge == "pad" or not is_padded(future):
                examples.append((inputs, future))
    return stack_examples(examples)


def transitions(episodes, keys, n_step=1, gamma=0.99, history=None):
    examples = []
    for episode in episodes:
        steps = count_usable_steps(episode, keys)
        for start in range(steps):
            end, total_reward, at_goal = start, 0.0, False
            while end < min(steps, start + n_step) and not at_goal:
                total_reward += gamma ** (end - start) * float(episode["rewards"][end])
                at_goal = end in episode.get("goals", ())
                end += 1
            ended = at_goal or (end == steps and episode["terminated"])
            example = {key: episode[key][start] for key in keys} | {
                "rewards": np.float32(total_reward),
                "discount": np.float32(0 if ended else gamma ** (end - start)),
                "done": end == steps,
                "terminated": ended,
            }
            for key in select_observation_keys(keys):
                for name, newest in {key: start, f"next/{key}": end}.items():
                    rows = newest if history is None else list(range(newest - history + 1, newest + 1))
                    example[name] = map_rows(
                        lambda row, key=key, episode=episode: get_padded_row(episode, key, row), rows
                    )
                example[f"mask/next/{key}"] = map_rows(functools.partial(has_row, episode, key), rows)
            for key in keys:
                if key.startswith("infos") and has_row(episode, key, count_steps(episode)):
                    example[f"next/{key}"] = episode[key][end]
            examples.append(example)
    return stack_examples(examples)
