import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

import tfh5rl
from tests.factories import make_counter_episodes, write_minari
from tfh5rl.curation import drawing

RED, GREEN, BLUE = COLORS = np.eye(3, dtype=np.uint8) * 255
FRAMES = np.broadcast_to(COLORS[:, None, None], (3, 12, 16, 3))


def compute_color_fractions(image):
    """Return the fractions of the pixels of `image` that are pure red, green and blue."""
    pixels = np.asarray(image.convert("RGB"))
    return np.array([(pixels == color).all(axis=-1).mean() for color in COLORS])


def make_image_episodes(frames):
    return [{"observations": frames, "actions": np.array([0.5, 2]), "rewards": np.array([0, 1]), "terminated": True}]


def test_gif_has_frames_in_order(run_cli, tmp_path):
    run_cli(
        "view",
        write_minari(tmp_path / "data.h5", make_image_episodes(FRAMES)),
        "-e",
        "episode_0",
        "-o",
        "out.gif",
        "--fps",
        5,
    )
    with Image.open("out.gif") as gif:
        assert gif.info["duration"] == 200
        np.testing.assert_array_equal(
            [compute_color_fractions(frame) > 0.05 for frame in ImageSequence.Iterator(gif)], np.eye(3)
        )


def test_png_has_requested_frame_count(run_cli, tmp_path):
    run_cli(
        "view",
        write_minari(tmp_path / "data.h5", make_image_episodes(FRAMES)),
        "-e",
        -1,
        "-o",
        "out.png",
        "--frames",
        2,
    )
    with Image.open("out.png") as image:
        assert (compute_color_fractions(image) > 0.05).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("frames", "first_pixel"),
    [
        (np.moveaxis(FRAMES, -1, 1) / 255, RED),
        (np.moveaxis(np.concatenate([FRAMES[::-1], FRAMES], axis=-1), -1, 1), RED),
        (np.concatenate([FRAMES, FRAMES[..., 2:]], axis=-1), RED),
        (FRAMES[..., 0] * np.uint16(20), [255] * 3),
        (np.where(FRAMES[..., :1], np.inf, np.nan), [255] * 3),
    ],
)
def test_draw_episode_supports_image_formats(frames, first_pixel):
    strip = drawing.draw_episode(tfh5rl.from_episodes(make_image_episodes(frames)), 0).axes[0].images[0].get_array()
    assert strip[0, 0].tolist() == list(first_pixel)
    assert strip[0, -1].tolist() != list(first_pixel)


def test_curves_plot_episode_values():
    figure = drawing.draw_episode(tfh5rl.from_episodes(make_counter_episodes([2, 3]))[::-1], 0)
    curves = {axes.get_title("left"): axes.lines[0].get_ydata().tolist() for axes in figure.axes}
    assert curves == {"observations": [1000, 1001, 1002, 1003], "actions": [1000, 1001, 1002], "rewards": [1, 1, 1]}


def test_histograms_count_lengths_and_returns_by_ending():
    episodes = make_counter_episodes([2, 2, 4]) + make_counter_episodes([4], terminated=True)
    episodes[0]["rewards"][:] = np.nan
    episodes[3]["rewards"] *= -1
    lengths, returns = drawing.draw_rollouts(tfh5rl.from_episodes(episodes)).axes

    def get_bar_heights(axes):
        return [
            {round(bar.get_center()[0]): bar.get_height() for bar in container if bar.get_height()}
            for container in axes.containers
        ]

    assert get_bar_heights(lengths) == [{4: 1}, {2: 2, 4: 1}]
    assert get_bar_heights(returns) == [{-4: 1}, {2: 1, 4: 1}]
    assert returns.get_xlabel() == "return (1 not finite)"


def test_names_are_not_typeset():
    name = "$\\nonsense{$ 速度\n"
    figure = drawing.draw_episode(tfh5rl.from_episodes([{"observations": {name: [1, 2]}}]), 0)
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"
    assert figure.axes[0].get_title("left") == "observations/$\\nonsense{$ 速度\\n"


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("-o out.jpg", 2, ".png or .gif"),
        ("-o out.gif", 2, "--episode"),
        ("-o out.png -e 8", 1, "from 0 to 7"),
        ("-o out.png -e episode8", 1, "Did you mean"),
        ("-o out.png -e 0 --key action", 1, "Did you mean 'actions'"),
        ("-o out.png -e 0 --frames 500", 1, "at most 32"),
        ("-o missing/out.png", 1, "missing/out.png"),
        ("-o existing.png", 1, "--overwrite"),
    ],
)
def test_invalid_options_write_nothing(run_cli, path, options, status, message):
    path.with_name("existing.png").write_text("original")
    assert message in run_cli("view", path, *options.split(), status=status)
    assert sorted(file.name for file in path.parent.iterdir()) == ["data.hdf5", "existing.png"]
    assert path.with_name("existing.png").read_text() == "original"
