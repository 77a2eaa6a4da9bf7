"""Small videos and LeRobot datasets, written with PyAV and pyarrow."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS, CAMERA = 10, "observation.images.top"


def make_frames(count, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (8, 16, 3), np.uint8)
    scene = np.asarray(Image.fromarray(noise).resize((256, 64), Image.Resampling.BICUBIC))
    return np.stack([np.roll(scene, 3 * index, 1)[:, :96] for index in range(count)])


def encode_video(frames, codec="libx264", first_pts=0, movflags=None, **options):
    container_options = {"movflags": movflags} if movflags else {}
    with av.open(stream := io.BytesIO(), "w", format="mp4", container_options=container_options) as container:
        track = container.add_stream(codec, FPS, options={"g": "5"} | options)
        track.height, track.width, track.pix_fmt = *frames.shape[1:3], "yuv420p"
        for pts, pixels in enumerate(frames, first_pts):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = pts, Fraction(1, FPS)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return stream.getvalue()


def decode_video(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def encode_png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_lerobot(root, version="v3.0", lengths=(12, 7, 9)):
    """Write a dataset, and return the expected rows of each episode by key."""

    def prepare_path(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    offsets, tables, records, expected = np.cumsum([0, *lengths]).tolist(), [], [], []
    frames, video_name = make_frames(offsets[-1]), f"videos/{CAMERA}/file-000.mp4"
    shared_video = encode_video(frames)
    for number, length in enumerate(lengths):
        start, stop, steps = offsets[number], offsets[number + 1], np.arange(length)
        rows = {"action": np.stack([steps, steps + 100 * number], 1).astype("f4"), "next.reward": steps.astype("f4")}
        rows |= {"next.done": (steps == length - 1) & (number == 1), "timestamp": (steps / FPS).astype("f4")}
        rows |= {"episode_index": np.full(length, number), "task_index": np.full(length, number % 2)}
        images = [{"bytes": encode_png(frame[:8, :8]), "path": None} for frame in frames[start:stop]]
        tables.append(pa.table({key: list(values) for key, values in rows.items()} | {"observation.image": images}))
        records.append({"episode_index": number, "length": length, "tasks": [f"task {number % 2}"]})
        if version == "v3.0":
            location = {"chunk_index": 0, "file_index": 0, "from_timestamp": start / FPS, "to_timestamp": stop / FPS}
            records[-1] |= {"data/chunk_index": 0, "data/file_index": 0, "dataset_from_index": start}
            records[-1] |= {f"videos/{CAMERA}/{name}": value for name, value in location.items()}
            rows[CAMERA] = decode_video(shared_video)[start:stop]
        else:
            pq.write_table(tables[-1], prepare_path(f"data/episode_{number:06d}.parquet"))
            prepare_path(f"videos/{CAMERA}/episode_{number:06d}.mp4").write_bytes(
                data := encode_video(frames[start:stop])
            )
            rows[CAMERA] = decode_video(data)
        expected.append(rows | {"observation.image": frames[start:stop, :8, :8]})
    tasks = [{"task_index": index, "task": f"task {index}"} for index in range(2)]
    if version == "v3.0":
        prepare_path(video_name).write_bytes(shared_video)
        pq.write_table(pa.concat_tables(tables), prepare_path("data/file-000.parquet"), row_group_size=10)
        pq.write_table(pa.Table.from_pylist(records), prepare_path("meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    else:
        for name, lines in ("episodes", records), ("tasks", tasks):
            prepare_path(f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    features = {key: {"dtype": str(rows.dtype), "shape": rows.shape[1:] or [1]} for key, rows in expected[0].items()}
    features[CAMERA]["dtype"], features["observation.image"]["dtype"] = "video", "image"
    stem = "file-{file_index:03d}" if version == "v3.0" else "episode_{episode_index:06d}"
    info = {"codebase_version": version, "fps": FPS, "features": features, "total_episodes": len(lengths)}
    info |= {"data_path": f"data/{stem}.parquet", "video_path": f"videos/{{video_key}}/{stem}.mp4", "chunks_size": 1000}
    (root / "meta/info.json").write_text(json.dumps(info | {"splits": {"train": "0:2", "test": "2:3"}}))
    return expected
