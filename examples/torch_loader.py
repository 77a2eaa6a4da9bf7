"""Behaviour cloning with PyTorch, from a `DataLoader` whose workers each read and cache their own shard.

python examples/torch_loader.py PATH [--x observations] [--y actions]
"""

import argparse

import torch

import tfh5rl


def main(path, x, y):
    data = tfh5rl.open(path)
    windows = tfh5rl.numpy.windows(data, 1, keys=[x, y], batch_size=64)
    loader = torch.utils.data.DataLoader(windows, batch_size=None, num_workers=2, persistent_workers=True)
    model = torch.nn.Sequential(torch.nn.LazyLinear(64), torch.nn.ReLU(), torch.nn.Linear(64, *data.spec[y].shape))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(1, 6):
        losses, window_count = [], 0
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch[x].float()), batch[y].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            window_count += len(batch[x])
        print(f"epoch {epoch}: {window_count} windows of {data.lengths.sum()}, loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--x", default="observations")
    parser.add_argument("--y", default="actions")
    main(**vars(parser.parse_args()))
