"""An all-clear says no more than what was read."""

import dataclasses

import torch

import trainvet
from trainvet.findings import Count, Coverage, Skipped


def test_the_sentence_counts_what_was_read():
    coverage = Coverage((Count("tensor", 2, 3, "every value of {}"), Count("checksum", 1)))
    assert coverage.checked == "Checked every value of 2 of 3 tensors and 1 checksum."
    assert (coverage["tensor"].unread, coverage["sample"].read) == (1, 0)
    assert Coverage((Count("tensor", 0, 3),)).checked == ""


def test_checks_that_were_skipped_for_one_reason_share_a_phrase():
    coverage = Coverage(skipped=(Skipped("a", "why"), Skipped("b", "other"), Skipped("c", "why")))
    assert coverage.not_checked == ["a, c (why)", "b (other)"]


def test_text_and_page_give_the_same_verdict():
    result = trainvet.show({"read": torch.ones(9), "meta": torch.ones(9, device="meta")})
    for report in (result.to_text(), result.to_html()):
        assert "Checked every value of 1 of 2 tensors." in report


def test_compare_gives_no_all_clear_for_files_that_it_could_not_read(save, tmp_path):
    for name in ("epoch_1.pt", "epoch_2.pt"):
        (tmp_path / name).write_bytes(b"")
    assert "No NaN or Inf" not in trainvet.compare(tmp_path, deep=True).to_text()
    save({"fc.weight": torch.ones(2, 2)}, "epoch_1.pt")
    assert "state of 1 of 2 files." in trainvet.compare(tmp_path, deep=True).to_text()


def test_what_was_skipped_is_a_field_of_the_result():
    result = trainvet.show(torch.ones(2), stats=False)
    assert result.skipped and result.skipped == result.coverage.skipped
    assert "skipped" in {field.name for field in dataclasses.fields(result)}
