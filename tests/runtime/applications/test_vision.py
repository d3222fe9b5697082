"""fastai's vision applications, as a new user would write them."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    IndexSplitter,
    MaskBlock,
    MixUp,
    TensorImage,
    Transform,
    aug_transforms,
    unet_learner,
    vision_learner,
)
from PIL import Image
from torchvision.models.resnet import BasicBlock, ResNet

from fastnan import DropNanRows, NanGuard, find_nan_items
from tests.runtime.learners import is_finite, silenced

N_VALID, BLANK = 4, 9


def small_resnet(**_):
    return ResNet(BasicBlock, [1, 1, 1, 1])


def write_images(folder, count, is_blank):
    pixels = np.random.default_rng(0).integers(0, 255, (count, 32, 32, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image * (not is_blank(number))).save(folder / f"{number:02}.png")
    return sorted(folder.glob("*.png"))


class StandardiseEach(Transform):
    order = 99

    def encodes(self, x: TensorImage):
        return (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True)


@pytest.fixture
def classifier(tmp_path):
    """One photo is black, and standardising it divides 0 by 0."""
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_y=lambda path: "even" if int(path.stem) % 2 == 0 else "odd",
        splitter=IndexSplitter(range(N_VALID)),
        batch_tfms=[*aug_transforms(max_lighting=0), StandardiseEach()],
    )
    dls = block.dataloaders(write_images(tmp_path, 20, lambda number: number == BLANK), bs=4, num_workers=0)
    return silenced(vision_learner(dls, small_resnet, pretrained=False))


def test_fine_tune_with_mixup_leads_to_the_black_photo(classifier):
    guard = NanGuard()
    classifier.fine_tune(1, cbs=[MixUp(), guard])
    assert [incident.diagnosis.phase for incident in guard.incidents] == ["input", "input"]
    for incident in guard.incidents:
        assert [classifier.dls.train_ds.items[n].name for n in incident.diagnosis.items] == ["09.png"]
    assert is_finite(classifier.model)
    guard.show_items()
    assert [axes.get_title() for axes in plt.gcf().axes if axes.images] == ["odd"]
    plt.close("all")


def test_the_black_photo_can_be_found_and_dropped(classifier):
    drop, guard = DropNanRows(), NanGuard()
    classifier.fit(1, cbs=[MixUp(), guard, drop])
    assert find_nan_items(classifier.dls.train)["item"].tolist() == drop.dropped_items == [BLANK - N_VALID]
    assert guard.incidents == []


def dice_loss(pred, mask):
    foreground = pred.softmax(1)[:, 1]
    recall = (foreground * mask).sum((1, 2)) / mask.sum((1, 2))
    precision = (foreground * mask).sum((1, 2)) / foreground.sum((1, 2))
    return 1 - (2 * recall * precision / (recall + precision + 1e-6)).mean()


def mask_of(path):
    mask = np.zeros((32, 32), np.uint8)
    mask[8:24, 8:24] = int(path.stem) != BLANK
    return mask


def test_unet_with_a_dice_loss_and_an_empty_mask(tmp_path):
    block = DataBlock(
        (ImageBlock, partial(MaskBlock, ["background", "lesion"])),
        get_y=mask_of,
        splitter=IndexSplitter(range(N_VALID)),
    )
    dls = block.dataloaders(write_images(tmp_path, 10, lambda _: False), bs=2, num_workers=0)
    learn, guard = (
        silenced(unet_learner(dls, small_resnet, pretrained=False, loss_func=dice_loss)),
        NanGuard(),
    )
    learn.fit(1, cbs=guard)
    (diagnosis,) = (incident.diagnosis for incident in guard.incidents)
    assert diagnosis.source.startswith("recall = ") and "0/0" in diagnosis.cause
    assert (diagnosis.items, diagnosis.rule) == ((BLANK - N_VALID,), "NAN002")
    assert is_finite(learn.model)
    guard.show_items()
    assert [len(axes.images) for axes in plt.gcf().axes] == [2]  # the image and its mask
    plt.close("all")
    assert torch.count_nonzero(guard.last_batch.targets[0][diagnosis.rows[0]]) == 0
