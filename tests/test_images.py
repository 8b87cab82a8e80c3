import io
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from plaingrpo import UserError
from plaingrpo.chat.images import MAX_PIXELS
from plaingrpo.data.loader import Loader
from plaingrpo.grpo import Config, log_probs
from plaingrpo.journal.metrics import SAMPLER_GAP
from plaingrpo.models import open_model, vision

import helpers
from helpers import IMAGE, close, noise_image, run, write_rows


def load(vlm, rows, name="rows.jsonl", **options):
    cfg = Config(model=vlm, dtype="float64", max_completion_length=4, **options)
    model, chat = open_model(cfg)
    return model, Loader(cfg, chat).file(write_rows(name, rows) if rows else name)


@pytest.mark.parametrize("options", [{}, {"image_splitting": True, "train_vision_tower": True}])
def test_mixed_rows_train_alike_in_any_split(pictures, options):
    pictures |= options | {"beta": 0.1, "num_iterations": 2, "adam_epsilon": 1e-4}
    whole = run(pictures, per_device_train_batch_size=16)
    split = run(pictures, per_device_train_batch_size=1, gradient_accumulation_steps=16, sampler_batch_size=3)
    split.assert_equal_up_to_rounding(whole)
    assert max(whole.series(SAMPLER_GAP)) < 1e-10
    assert whole.series("kl")[0] == 0
    start = load_file(Path(pictures["model"], "model.safetensors"))
    moved = {
        name.split(".")[1] for name, x in whole.weights.items() if not torch.equal(x, start[name].double())
    }
    assert "connector" in moved
    assert ("vision_model" in moved) == bool(options)


def test_each_row_is_sampled_with_its_own_images(pictures, vlm):
    done = run(pictures, per_device_train_batch_size=16, max_steps=1)
    model, data = load(vlm, None, pictures["train_file"])
    for line in done.rollouts:
        alone = helpers.plain_logps(
            model, line["prompt_ids"], line["completion_ids"][0], **data.images([line["row"]])
        )
        close(alone, line["logps"][0])
    prompt = list(data[1].ids)
    assert helpers.plain_logps(model, prompt, [9], **data.images([1])) != helpers.plain_logps(
        model, prompt, [9], **data.images([3])
    )


@pytest.mark.parametrize(
    ("options", "passes"), [({"beta": 0.1, "num_iterations": 2}, 1), ({"train_vision_tower": True}, 2)]
)
def test_an_image_is_encoded_once_for_its_group(pictures, monkeypatch, options, passes):
    tiles, real = [], vision._Tower.forward
    monkeypatch.setattr(vision._Tower, "forward", lambda self, x: tiles.append(len(x)) or real(self, x))
    run(pictures | options, per_device_train_batch_size=16, max_steps=options.get("num_iterations", 1))
    assert sum(tiles) == 4 * passes


def test_a_replay_needs_no_image_but_those_in_the_run_folder(pictures):
    shutil.move((first := run(pictures)).path, "moved")
    for path in Path().glob("*.png"):
        path.unlink()
    again = run(pictures, replay="moved/rollouts.jsonl", train_file=None, reward=None)
    close(again.weights, helpers.Folder("moved").weights, 0)
    assert not first.path.exists()


def test_every_way_to_name_an_image(vlm):
    Path("data").mkdir()
    noise_image((8, 8)).save("data/a.png")
    parts = [{"type": "image"}, {"type": "text", "text": "Q"}]
    rows = [
        {"question": "Q", "image": "a.png"},
        {"question": "<image>Q", "image": ["a.png"]},
        {"question": [{"role": "user", "content": parts}], "image": "a.png"},
        {"question": [{"role": "user", "content": [{"type": "image", "image": "a.png"}, parts[1]]}]},
    ]
    _, data = load(vlm, rows, "data/rows.jsonl")
    table = [{"question": "Q", "images": [{"bytes": Path("data/a.png").read_bytes(), "path": None}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), "rows.parquet")
    assert {problem.key() for problem in data} == {load(vlm, None, "rows.parquet")[1][0].key()}


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "rgb"),
    [
        ("L", 51, "png", [51] * 3),
        ("I;16", 51 * 257, "png", [51] * 3),
        ("P", (255, 0, 51), "gif", [255, 0, 51]),
        ("RGBA", (0, 0, 0, 0), "png", [255] * 3),
        ("CMYK", (255, 0, 0, 0), "tiff", [0, 255, 255]),
    ],
)
def test_colour_modes(vlm, mode, colour, suffix, rgb):
    Image.new(mode, (8, 8), colour).save(f"a.{suffix}")
    pixels = load(vlm, [{"question": "Q", "image": f"a.{suffix}"}])[1].pixels(0)["pixel_values"]
    close((pixels[0, :, 5, 5] + 1) * 127.5, rgb, 1e-4)


def test_exif_rotation(vlm):
    image, exif = noise_image((20, 8)), Image.Exif()
    exif[0x0112] = 6
    image.save("upright.png")
    image.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    _, data = load(
        vlm, [{"question": "Q", "image": f"{n}.png"} for n in ("upright", "turned")], image_splitting=True
    )
    close(data.pixels(0), data.pixels(1), 0)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "cannot read the image"),
        ("cut.png", "corrupt"),
        ("big.png", "too large"),
        ("http://127.0.0.1/a", "not fetched"),
    ],
)
def test_a_bad_image_is_refused_by_row(vlm, image, cause):
    noise_image((30, 30)).save(file := io.BytesIO(), "PNG")
    Path("cut.png").write_bytes(file.getvalue()[:900])
    Image.new("1", (10_000, MAX_PIXELS // 10_000 + 1)).save("big.png")
    with pytest.raises(UserError, match=f"row 2 .*{cause}"):
        load(vlm, [{"question": "Q"}, {"question": "Q", "image": image}])


def test_a_text_only_model_refuses_an_image(pictures, model):
    with pytest.raises(UserError, match=r"row 2 .*text-only model"):
        run(pictures, model=model)


def test_truncation_never_cuts_image_tokens(vlm):
    noise_image((8, 8)).save("a.png")
    rows = [{"question": "123456", "image": "a.png"}]
    whole = list(load(vlm, rows, image_splitting=True)[1][0].ids)
    cut = list(load(vlm, rows, image_splitting=True, max_prompt_length=len(whole) - 5)[1][0].ids)
    first = whole.index(helpers.tokenizer().token_to_id("1"))
    assert cut == whole[:first] + whole[first + 5 :]
    assert cut.count(IMAGE) == 20
    with pytest.raises(UserError, match="image tokens"):
        load(vlm, rows, image_splitting=True, max_prompt_length=20)


def test_a_sampled_placeholder_is_an_ordinary_token(pictures, vlm):
    model, data = load(vlm, None, pictures["train_file"])
    completions, groups = [[IMAGE, IMAGE, 20], [20, 2], [IMAGE, 2], [2]], []
    for row, images in enumerate([[], ["a.png"]]):
        logps = [
            helpers.plain_logps(model, list(data[row].ids), c, **data.images([row])).tolist()
            for c in completions
        ]
        groups.append({"prompt_ids": list(data[row].ids), "completion_ids": completions, "logps": logps})
        groups[-1] |= {"images": images, "rewards": [0, 1, 2, 4]}
    assert (
        run(pictures, replay=write_rows("replay.jsonl", groups), max_steps=1).series(SAMPLER_GAP)[0] < 1e-10
    )


def test_the_tree_shares_tokens_only_among_equal_pictures(pictures, vlm):
    """Two prompts that part before one picture, the first again with another picture, and plain text."""
    model, data = load(vlm, None, pictures["train_file"])
    prompts = [[20, 21, *[IMAGE] * 4, 22], [20, 23, *[IMAGE] * 4], [20, 21, *[IMAGE] * 4, 22], [20, 21]]
    rows, completions = [1, 1, 3, 0], [[30, 31], [IMAGE, 30], [30, 31], [30, 31]]
    together = log_probs(model, prompts, completions, **data.images(rows))[0]
    for n, row in enumerate(rows):
        close(together[n], helpers.plain_logps(model, prompts[n], completions[n], **data.images([row])))


def test_a_frozen_tower_that_is_changed_encodes_again(pictures, vlm):
    model, data = load(vlm, None, pictures["train_file"])
    model.requires_grad_(False)
    before = helpers.plain_logps(model, list(data[1].ids), [9], **data.images([1]))
    model.vision.vision_model.post_layernorm.bias.add_(1)
    assert helpers.plain_logps(model, list(data[1].ids), [9], **data.images([1])) != before
