"""Typical command lines of `ptaskd map`, typed into bash. Small scripts stand in for the large programs."""

import csv
import gzip
import hashlib
import io

TRAIN = """\
import argparse, json, os, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int)
given, gpu = parser.parse_args(), os.environ["CUDA_VISIBLE_DEVICES"]
os.mkdir(f"gpu-{gpu}-in-use")
print("training")
time.sleep(0.02)
os.rmdir(f"gpu-{gpu}-in-use")
print(json.dumps({"loss": given.lr * 100 + given.seed / 10, "gpu": gpu}))
"""
GPUS = '[resources.gpu]\nitems = ["0", "1"]\nenv = "CUDA_VISIBLE_DEVICES"\n'


def stand_in(pool, name, script):
    (pool / "bin").mkdir()
    (pool / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (pool / "bin" / name).chmod(0o755)
    pool.env["PATH"] = f"{pool / 'bin'}:{pool.env['PATH']}"


def test_compressing_logs(batch):
    for name in ("a.log", "b c.log"):
        (batch / name).write_text(name)
    batch.shell("ptaskd map gzip -9 ::: *.log")
    assert {path.name: gzip.decompress(path.read_bytes()) for path in batch.directory.iterdir()} == {
        "a.log.gz": b"a.log",
        "b c.log.gz": b"b c.log",
    }


def test_making_thumbnails(batch):
    stand_in(batch, "convert", 'cat "$1"; echo " $2 $3 $4"')
    batch.shell("mkdir thumbs 'my photos'")
    (batch / "my photos/it's $5.jpg").write_text("pixels")
    batch.shell("find . -name '*.jpg' | ptaskd map 'convert {} -resize 64x64 png:- | gzip > thumbs/{/.}.png.gz'")
    assert gzip.decompress((batch / "thumbs/it's $5.png.gz").read_bytes()) == b"pixels -resize 64x64 png:-\n"


def test_hashing_a_tree(batch):
    names = [f"file {number}" for number in range(300)]
    for name in names:
        (batch / name).write_text(name)
    printed = batch.shell("find . -type f -print0 | ptaskd map -0 -X sha256sum --")
    expected = [f"{hashlib.sha256(name.encode()).hexdigest()}  ./{name}" for name in names]
    assert sorted(printed.splitlines()) == sorted(expected)


def test_aligning_the_samples_of_a_sheet(batch):
    stand_in(batch, "bwa", 'echo >> calls; cat "$3" "$4"')
    (batch / "samples.csv").write_text("sample,r1,r2\n007,a 1.fq,a 2.fq\nb,b1.fq,b2.fq\n")
    line = "ptaskd map --csv samples.csv --record run1 --resume 'bwa mem ref.fa {r1} {r2} > {sample}.sam'"
    batch.shell(f"echo A > 'a 1.fq'; echo C > 'a 2.fq'; echo G > b1.fq; {line}", code=1)
    batch.shell(f"echo T > b2.fq; {line}")
    assert [(batch / name).read_text() for name in ("007.sam", "b.sam", "calls")] == ["A\nC\n", "G\nT\n", "\n\n\n"]
    rows = csv.DictReader(io.StringIO(batch.shell("ptaskd -C run1 results --state succeeded --csv")))
    assert [row["sample"] for row in rows] == ["007", "b"]


def test_counting_in_blocks_of_a_large_file(batch):
    (batch / "big.log").write_bytes(b"an ERROR\n" * 1000 + b"all is well in this line\n" * 900_000 + b"an ERROR\n")
    assert batch.shell("ptaskd map --pipe --block 10M -k --ok-exit 0,1 grep -c ERROR < big.log") == "1000\n0\n1\n"


def test_submitting_a_small_sweep(pool):
    pool.configure(GPUS)
    pool.start(workers=4)
    (pool / "train.py").write_text(TRAIN)
    printed = pool.shell(
        "ptaskd map --submit --grid lr=0.1,0.01 --grid seed=1..3 --needs gpu=1 --name sweep "
        "python train.py --lr {lr} --seed {seed}"
    )
    assert printed.split() == [*"123456"]
    assert [(task.state, task.params) for task in pool.finish()] == [
        ("succeeded", {"lr": lr, "seed": seed}) for lr in ("0.1", "0.01") for seed in "123"
    ]


def test_a_sweep_on_two_gpus_gives_a_sorted_table(pool):
    pool.configure(GPUS)
    pool.start(workers=4)
    (pool / "train.py").write_text(TRAIN)
    pool.shell(
        "ptaskd map --submit --grid lr=0.1,0.01,0.5 --grid seed=1..6 --needs gpu=1 --name sweep "
        "python train.py --lr {lr} --seed {seed} && ptaskd wait"
    )
    header, *lines = (line.split() for line in pool.shell("ptaskd results --name sweep --sort loss").splitlines())
    rows = [dict(zip(map(str.lower, header), line, strict=False)) for line in lines]
    assert [(row["lr"], row["seed"]) for row in rows] == [(lr, n) for lr in ("0.01", "0.1", "0.5") for n in "123456"]
    assert (rows[0]["loss"], {row["gpu"] for row in rows}) == ("1.1", {"0", "1"})
