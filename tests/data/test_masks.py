import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from fastkl import data
from tests.data.formats import disc, save

pytestmark = pytest.mark.filterwarnings("error")
OUTER, INNER = disc(40, 48, 15).astype(np.uint8), disc(40, 48, 6).astype(np.uint8)
CLASSES = OUTER + INNER
BORDER = disc(40, 48, 16) & ~disc(40, 48, 15)
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def only_mask(folder, name, mask, size=None, **options):
    save(folder / name / "images" / "case.1.JPG", np.zeros((40, 48, 3), np.uint8))
    save(folder / name / "masks" / f"case.1{name[1:]}", mask, **options)
    return data.load("masks", folder / name, "train", size=size)[0][1]


def test_a_mask_is_the_same_however_it_was_saved(tmp_path):
    truth = disc(40, 48, 11)
    marks, noise = truth.astype(np.uint8), np.random.default_rng(0).integers(8, size=truth.shape)
    indexed = Image.fromarray(marks).convert("P")
    indexed.putpalette([0, 0, 0, 128, 0, 0])
    for name, mask in [
        ("a.png", marks),
        ("b.png", marks * 255),
        ("c.png", truth),
        ("d.jpg", marks * 255),
        ("e.png", np.where(truth, 255 - noise, noise).astype(np.uint8)),
        ("f.png", marks.astype(np.uint16) * 65535),
        ("g.tif", marks.astype(np.uint16)),
        ("h.png", indexed),
        ("i.png", np.stack([marks * 0 + 255] * 3 + [marks * 255], 2)),
        ("l.gif", marks * 255),
        ("m.webp", marks * 255),
        ("n.png", Image.fromarray(marks * 255).filter(ImageFilter.GaussianBlur(0.6))),
        ("o.tif", marks.astype(np.float32)),
        ("j.bmp", np.stack([marks * 0, marks * 0, marks * 255], 2)),
    ]:
        assert torch.equal(only_mask(tmp_path, name, mask)[0], torch.from_numpy(truth).float()), (
            name
        )
    assert only_mask(tmp_path, "k.png", marks, size=17).unique().tolist() == [0, 1]


def test_an_ambiguous_mask_is_refused(tmp_path):
    outer, inner = OUTER, INNER
    blurred = Image.fromarray(128 * outer + 127 * inner).filter(ImageFilter.GaussianBlur(1))
    for name, mask, message in [
        ("b.jpg", 128 * outer + 127 * inner, "several classes"),
        ("c.jpg", 255 * np.stack([outer - inner, inner, 0 * inner], 2), "several classes"),
        ("a.png", blurred, "several classes that was blurred"),
        ("f.tif", outer * np.float32(0.5), "whole numbers"),
        ("d.jpg", outer, "every mask is empty"),
        ("e.png", outer.T, "but its mask is 40×48"),
    ]:
        with pytest.raises(ValueError, match=message):
            only_mask(tmp_path, name, mask)


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(np.ravel(colours).tolist() + [224] * (768 - np.size(colours)))
    return image


def load(folder, *masks, extension=".png", **options):
    for index, mask in enumerate(masks):
        save(folder / "images" / f"{index}.png", np.zeros((40, 48), np.uint8))
        save(folder / "masks" / f"{index}{extension}", mask)
    return data.load("masks", folder, "all", **options)


@pytest.mark.parametrize(
    ("masks", "extension"),
    [
        ([CLASSES], ".png"),
        ([CLASSES], ".tif"),
        ([CLASSES * 100], ".gif"),
        ([128 * OUTER + 127 * INNER], ".bmp"),
        ([CLASSES.astype(np.uint16) * 1000], ".png"),
        ([np.dstack([CLASSES] * 3)], ".png"),
        ([COLOURS[CLASSES]], ".png"),
        ([np.array([[255] * 3, *COLOURS[1:]], np.uint8)[CLASSES]], ".png"),
        ([paletted(CLASSES, COLOURS)], ".png"),
        ([paletted(CLASSES, 0 * COLOURS)], ".png"),
        ([paletted(CLASSES, COLOURS), CLASSES], ".png"),
        ([paletted(CLASSES, COLOURS), paletted(CLASSES, COLOURS // 2)], ".png"),
        ([paletted(CLASSES, COLOURS), paletted(2 - CLASSES, COLOURS[::-1])], ".png"),
        ([paletted(CLASSES, [[0] * 3, [100] * 3, [200] * 3]), CLASSES * 100], ".png"),
    ],
)
def test_classes_are_the_same_however_they_were_saved(masks, extension, tmp_path):
    images = load(tmp_path, *masks, extension=extension)
    assert (len(images.classes), images.has_masks, images.labels) == (3, True, None)
    assert images[:][1].tolist() == [CLASSES.tolist()] * len(masks)
    assert images.mask_counts()[0].tolist() == np.bincount(CLASSES.ravel()).tolist()
    images.reader.mask_image(images[0][1]).save(tmp_path / "predicted.png")
    assert torch.equal(images.reader.read_mask(tmp_path / "predicted.png"), images.targets[0])


@pytest.mark.parametrize("truth", [OUTER, CLASSES])
@pytest.mark.parametrize("form", [np.asarray, lambda mask: paletted(mask, COLOURS)])
def test_an_ignored_border_is_no_class(truth, form, tmp_path):
    marked = np.where(BORDER, 255, truth).astype(np.uint8)
    with pytest.warns(UserWarning, match="255, which is taken to mean ignore"):
        guessed = load(tmp_path, form(marked))
    for images in (guessed, load(tmp_path, ignore=255), load(tmp_path, ignore=255, stream=True)):
        assert images[0][1].tolist() == marked.tolist()
        assert images.mask_counts().tolist() == [np.bincount(truth[~BORDER]).tolist()]
    as_class = load(tmp_path, mask_values=[0, 1, 2, 255])
    assert as_class[0][1].tolist() == np.where(BORDER, 3, truth).tolist()


def test_masks_that_each_hold_one_class(tmp_path):
    assert load(tmp_path / "a", OUTER, 2 * OUTER)[:][1].amax((1, 2)).tolist() == [1, 2]
    binary = load(tmp_path / "b", OUTER, 255 * OUTER)
    assert binary.targets.dtype == torch.bool
    assert binary.targets.view(torch.uint8).max() == 1
    assert binary.mask_counts().tolist() == [np.bincount(OUTER.ravel()).tolist()] * 2


def test_given_classes_number_masks_alike_at_sites_that_lack_some(tmp_path):
    images = load(tmp_path / "a", 2 * OUTER, classes=["none", "liver", "tumour"])
    assert images[0][1].tolist() == (2 * OUTER).tolist()
    images = load(tmp_path / "b", 255 * OUTER, extension=".jpg", classes=["none", "polyp"])
    assert (images[0][1].tolist(), images[0][1].dtype) == (OUTER.tolist(), torch.int64)


def test_an_unclear_background_is_asked_for(tmp_path):
    with pytest.raises(ValueError, match="either may be the background"):
        load(tmp_path / "a", paletted(OUTER, [[255] * 3, [0] * 3]))
    for values in ([0, 1], [255, 0], ["#FFFFFF", "#000000"]):
        assert load(tmp_path / "a", mask_values=values)[0][1].tolist() == OUTER.tolist()
    red_on_white = paletted(OUTER, [[255] * 3, [255, 0, 0]])
    assert load(tmp_path / "b", red_on_white)[0][1].tolist() == OUTER.tolist()
    save(tmp_path / "c/images/0.png", OUTER)
    save(tmp_path / "c/masks/0.png", 255 - 255 * OUTER)
    with pytest.warns(UserWarning, match="bright in their corners"):
        data.load("masks", tmp_path / "c", "train")


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (CLASSES, {"mask_values": [0, 1]}, r"0.png: it holds \[2\]"),
        (COLOURS[CLASSES], {"mask_values": [0, 1, 2]}, "0.png: it is in colour"),
        (CLASSES, {"classes": ["a", "b"]}, "there are 2 classes"),
        (255 * OUTER, {"ignore": 255}, "must mark 2 to 255 classes"),
        (255 * OUTER, {"ignore": 9, "extension": ".jpg"}, "JPEG or blurred"),
        (255 * OUTER, {"mask_values": [0, 255], "extension": ".jpg"}, "JPEG changes"),
        (CLASSES, {"mask_values": [0, 1, 2], "ignore": 2}, "must differ"),
        (CLASSES, {"mask_values": [0, "red"]}, "integer or a colour"),
        (CLASSES, {"mask_values": [0, 1, 2], "classes": ["a", "b"]}, "2 classes and 3 mask_values"),
    ],
)
def test_values_that_do_not_fit_are_refused(mask, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, mask, **options)


def test_sites_that_mark_classes_differently_are_named(tmp_path):
    load(tmp_path / "north", CLASSES)
    load(tmp_path / "south", CLASSES * 100)
    with pytest.warns(UserWarning, match="only the masks of (north|south) hold"):
        data.load("sites", tmp_path, "train")
