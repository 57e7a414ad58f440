"""Every command on URLs, against real servers."""

import base64
import itertools
import json
import signal
import subprocess
import sys
import threading

import boto3
import h5py
import numpy as np
import pytest
import torch
from helpers import document_of, linux_only, run
from safetensors.torch import save_file
from servers import http_server, s3_server

import trainvet
from trainvet import TrainvetError
from trainvet.core.urls import without_secrets
from trainvet.sources.io import remote, retries
from trainvet.sources.io.locations import list_files, list_folder


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(300, 2000), torch.nn.Linear(2000, 3))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for name in ("run", "hub"):
        (root / name).mkdir()
    for epoch in range(3):
        saved = {"epoch": epoch, "val_loss": abs(epoch - 1.1), "model": model(epoch).state_dict()}
        torch.save(saved, root / f"run/epoch {epoch}.pt")
    state = model(0).state_dict()
    for name, tensor in state.items():
        save_file({name: tensor}, root / f"hub/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in state}}
    (root / "hub/model.safetensors.index.json").write_text(json.dumps(index))
    torch.save(
        {"image": torch.rand(2, 3, 8, 8)}, root / "legacy.pt", _use_new_zipfile_serialization=False
    )
    np.savez_compressed(root / "arrays.npz", x=np.arange(99_999))
    with h5py.File(root / "table.h5", "w") as table:
        table["x"] = np.arange(9.0)
    (root / "empty.pt").touch()
    return root


@pytest.fixture
def web(files, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http_server(files) as server:
        yield server


@pytest.fixture(scope="module")
def bucket(files):
    with s3_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in (environment | {"no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=environment["AWS_ENDPOINT_URL"])
        client.create_bucket(Bucket="bucket")
        for file in filter(lambda path: path.is_file(), files.rglob("*")):
            client.put_object(
                Bucket="bucket", Key=str(file.relative_to(files)), Body=file.read_bytes()
            )
        yield client


def failure(call, *arguments, **options):
    with pytest.raises(TrainvetError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_results_equal_the_local_ones(kind, files, web, bucket, tmp_path):
    def results(base):
        yield from (
            trainvet.show(f"{base}/{name}")
            for name in ("legacy.pt", "arrays.npz", "table.h5", "hub/")
        )
        yield trainvet.info(f"{base}/run/")
        yield trainvet.compare(f"{base}/run/", deep=True)
        yield trainvet.diff(f"{base}/run/epoch 0.pt", f"{base}/hub/model.safetensors.index.json")
        yield trainvet.scan(f"{base}/run/")
        yield trainvet.scan(f"{base}/hub/0.*.safetensors")
        yield trainvet.view(f"{base}/legacy.pt")
        yield trainvet.dryload(f"{base}/run/epoch 1.pt", model(0))
        yield trainvet.extract(f"{base}/run/epoch 1.pt", tmp_path / "out.safetensors")

    url = web.url if kind == "http" else "s3://bucket"
    for local, fetched in zip(results(files), results(url), strict=True):
        text = json.dumps(document_of(fetched)).replace(url, str(files)).replace("%20", " ")
        assert json.loads(text) == document_of(local)
    assert failure(trainvet.show, f"{url}/nothing.pt").code == "not-found"
    assert "is empty" in failure(trainvet.show, f"{url}/empty.pt").message


@pytest.mark.parametrize("is_zip", [True, False])
def test_an_index_costs_under_2_percent_of_1_gib(web, files, is_zip):
    state = {f"layers.{n}.weight": torch.empty(1 << 20) for n in range(256)}
    path = files / "large.pt"
    if is_zip:
        pytest.importorskip("torch", minversion="2.5")  # for skip_data
        with torch.serialization.skip_data():  # a sparse file
            torch.save({"epoch": 1, "model": state}, path)
    else:  # the same number of tensors in a tenth of the size, held to the same number of bytes
        smaller = {name: torch.zeros(100_000) for name in state}
        torch.save({"epoch": 1, "model": smaller}, path, _use_new_zipfile_serialization=False)
    try:
        for call in (trainvet.info, trainvet.compare, lambda url: trainvet.show(url, stats=False)):
            web.sent = 0
            assert "large.pt" in call(f"{web.url}/large.pt").to_text()
            assert 0 < web.sent < 0.02 * 2**30
    finally:
        path.unlink()


@pytest.mark.parametrize("trouble", [503, 429, "hang up", "half"])
def test_passing_failures_are_tried_again(web, files, trouble):
    web.troubles = itertools.cycle([trouble, trouble, None])
    fetched = trainvet.show(f"{web.url}/run/epoch 0.pt")
    assert [t.stats for t in fetched.tensors] == [
        t.stats for t in trainvet.show(files / "run/epoch 0.pt").tensors
    ]


def test_lasting_failures_are_named_and_blame_no_tensor(web):
    url = f"{web.url}/run/epoch 0.pt"
    web.troubles = itertools.chain([None] * 4, itertools.repeat(500))
    assert (
        error := failure(trainvet.show, url)
    ).code == "network" and "status 500" in error.message
    web.troubles = iter([403])
    assert failure(trainvet.show, url).code == "permission"


def test_a_server_that_ignores_ranges(web, files):
    web.takes_ranges = False
    fetched = trainvet.show(f"{web.url}/run/epoch 0.pt")
    assert (
        fetched.checksums == trainvet.show(files / "run/epoch 0.pt").checksums
        and not fetched.findings
    )
    assert web.sent <= 2 * fetched.size


def test_an_object_that_is_replaced(web, files):
    tree = trainvet.load(f"{web.url}/run/epoch 0.pt")
    (files / "run/epoch 0.pt").touch()
    assert failure(tree["model"]["0.weight"].numpy).code == "changed"


def test_a_link_that_expires_midway_blames_no_tensor(web):
    def admits(request):
        start, end = map(int, request.headers["Range"][6:].split("-"))
        return end - start < 100_000

    web.admits = admits
    assert "refuses" in failure(trainvet.show, f"{web.url}/run/epoch 0.pt").message


@pytest.fixture
def batches(tmp_path, web):
    """A server of 60 small files, and the requests that it has had."""
    (tmp_path / "data").mkdir()
    for number in range(60):
        np.save(tmp_path / f"data/{number:02d}.npy", np.arange(4000.0))
    with http_server(tmp_path / "data") as server:
        requests = []
        server.admits = lambda request: not requests.append(request.path)
        yield server, requests


def test_a_scan_asks_little_and_passes_a_dead_link(batches, tmp_path):
    server, requests = batches
    (tmp_path / "data/gone.npy").symlink_to("nowhere")
    result = trainvet.scan(f"{server.url}/")
    assert result.flagged == (f"{server.url}/gone.npy",) and requests.count("/07.npy") == 3
    assert list(list_files(f"{server.url}/*.npy")) == list(list_files(f"{server.url}/"))


def test_an_outage_stops_a_scan(batches, tmp_path):
    (server, _), journal, read = batches, tmp_path / "journal", []

    def fail(done, total):
        server.troubles = itertools.repeat(503)
        read.append(done)

    error = failure(trainvet.scan, f"{server.url}/", journal=journal, progress=fail)
    assert error.code == "network" and "in a row" in error.message and len(read) < 60
    server.troubles = itertools.chain([None], failures := itertools.repeat(503, 9999))
    assert failure(trainvet.scan, f"{server.url}/").code == "network"
    assert len(list(failures)) > 9999 - 4 * 60
    result = trainvet.scan(f"{server.url}/", journal=journal)
    assert result.from_journal and not result.flagged and result.tensors[0].count == 60


@linux_only
def test_ctrl_c_does_not_wait_for_a_silent_server(web):
    is_asked, may_answer = threading.Event(), threading.Event()

    def admits(request):
        if request.headers.get("Range", "").startswith("bytes=0-8"):
            is_asked.set()
            may_answer.wait()
        return True

    web.admits = admits
    with subprocess.Popen(
        [sys.executable, "-m", "trainvet", "scan", f"{web.url}/run/"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            assert is_asked.wait(30)
            process.send_signal(signal.SIGINT)
            assert not process.communicate(timeout=30)[1].strip() and process.returncode == 130
        finally:
            may_answer.set()
            process.kill()


def test_urls_that_differ_only_in_their_queries(batches, tmp_path):
    urls = [f"{batches[0].url}/00.npy?id={number}" for number in (1, 2)]
    for _ in range(2):
        result = trainvet.scan(urls, journal=tmp_path / "journal")
        assert (result.files, result.from_journal) == (2, 0)


def test_a_glob_on_s3_asks_about_no_file(bucket, monkeypatch):
    monkeypatch.setattr(remote, "details", None)
    found = [*list_files("s3://bucket/run/*.pt"), *list_files("s3://bucket/r*")]
    assert found[:3] == found[3:] and all(file.size and file.version for file in found)


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "{}/legacy.pt?signature=SECRET", "--html", "out"],
        ["show", "{}/nothing.pt?signature=SECRET", "--traceback"],
        ["info", "{}/run/", "--json"],
        ["compare", "{}/run/", "{}/nothing.pt", "--csv", "out"],
        ["scan", "{}/run/", "{}/legacy.pt?signature=SECRET", "--journal", "out"],
        ["show", "a", "{}/one-too-many"],
    ],
)
def test_credentials_are_used_and_never_shown(web, tmp_path, arguments):
    token = base64.b64encode(b"me:SECRET").decode()
    web.admits = lambda request: request.headers.get("Authorization") == f"Basic {token}"
    url = web.url.replace("://", "://me:SECRET@")
    done = run(*(text.format(url) for text in arguments), cwd=tmp_path)
    said = done.stdout + done.stderr + "".join(path.read_text() for path in tmp_path.iterdir())
    assert web.url in said and "SECRET" not in said and "refuses" not in said


def test_folder_markers_are_not_files(bucket):
    markers = ["m/", "m/a/", "m/b", "m/b_$folder$", "m/none/"]
    for key in [*markers, "m/a/empty.pt", "m/b/what?.pt", "m/lr[1]/x.pt"]:
        bucket.put_object(Bucket="bucket", Key=key, Body=b"")
    expected = [f"s3://bucket/m/{name}" for name in ("a/empty.pt", "b/what?.pt", "lr[1]/x.pt")]
    for path in ("m", "m/", "m/*", "m/**"):
        assert sorted({file.path for file in list_files(f"s3://bucket/{path}")}) == expected
    assert list_folder("s3://bucket/m") == dict.fromkeys(["a", "b", "lr[1]", "none"], True)
    for path in ("m/lr[1]", "m/lr[1]/x.pt", "m/lr[1]/*.pt", "m/l[qr]*/x.pt"):
        assert [file.path for file in list_files(f"s3://bucket/{path}")] == expected[2:]


def test_many_hdf5_files_are_tried_at_once(web, tmp_path):
    for number in range(9):
        with h5py.File(tmp_path / f"{number}.h5", "w") as table:
            table["large"] = np.ones(40_000)
            table.create_dataset("packed", data=np.ones(9), compression="gzip")
    with http_server(tmp_path) as server:
        result = trainvet.scan(f"{server.url}/")
    assert not result.findings and [tensor.count for tensor in result.tensors] == [9, 9]


def test_a_signed_link(bucket):
    link = bucket.generate_presigned_url(
        "get_object", {"Bucket": "bucket", "Key": "run/epoch 1.pt"}
    )
    described = trainvet.info(link)
    assert described.epoch == 1 and described.file == link.partition("?")[0]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/a.pt", "s3://bucket/a.pt"),
        ("https://token@host/a.pt?x=1#y", "https://host/a.pt"),
        ("HTTPS://host/epoch 1.pt?X-Amz-Signature=1", "HTTPS://host/epoch 1.pt"),
        ("https://host/a.pt: is it there?", "https://host/a.pt: is it there?"),
        ("hf://org/model@v1/a.pt", "hf://org/model@v1/a.pt"),
        ("http://host:80/run@2/a.pt", "http://host:80/run@2/a.pt"),
        ("https://host/a.pt?name=attachment; 'a b'&sig=1", "https://host/a.pt"),
        ("http://host/a?x=1&s=2 and http://host/b?x=1&s=3", "http://host/a and http://host/b"),
        ("abfs://container/a.pt?sv=1&sig=2", "abfs://container/a.pt"),
        ("s3://bucket/epoch_?.pt", "s3://bucket/epoch_?.pt"),
    ],
)
def test_what_counts_as_a_secret(url, shown):
    assert without_secrets(url) == shown


def test_a_missing_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    error = failure(trainvet.show, "gs://bucket/a.pt")
    assert (error.code, error.hint) == ("missing-package", "pip install gcsfs")
    assert "not understood" in failure(trainvet.show, "nonsense://a.pt").message
