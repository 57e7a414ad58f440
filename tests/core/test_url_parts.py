"""Taking paths and URLs apart, and joining them."""

import os

import pytest

from trainvet.core.urls import file_name, join, labels, parent, without_secrets


@pytest.mark.parametrize(
    ("folder", "name", "path"),
    [
        ("run", "a b.pt", os.path.join("run", "a b.pt")),
        ("", "a.pt", "a.pt"),
        ("s3://bucket/run", "50% #1?.pt", "s3://bucket/run/50% #1?.pt"),
        ("https://host/run/", "50% #1?.pt", "https://host/run/50%25%20%231%3F.pt"),
        ("https://me:pw@host/?sig=a/b", "epoch=1.pt", "https://me:pw@host/epoch=1.pt?sig=a/b"),
    ],
)
def test_a_path_is_its_parent_and_its_name(folder, name, path):
    assert (join(folder, name), parent(path), file_name(path)) == (path, folder, name)


def test_a_folder_on_the_web_ends_in_a_slash():
    folder = join("https://host/run?sig=1", "step 1", is_folder=True)
    assert folder == "https://host/run/step%201/?sig=1"
    assert (parent(folder), file_name(folder)) == ("https://host/run/?sig=1", "step 1")
    assert file_name("https://me:pw@host/") == ""


def test_labels_differ_and_hold_no_secret():
    urls = ["https://host/get?run=b&sig=1", "https://host/get?run=a&sig=2", "https://host/a?sig=3"]
    found = list(labels([*urls, urls[0], "a.pt"]).values())
    assert found == ["https://host/get#1", "https://host/get#2", "https://host/a", "a.pt"]
    assert list(map(without_secrets, found)) == found
