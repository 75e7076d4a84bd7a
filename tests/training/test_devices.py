"""Training on several virtual CPU devices, and in two processes on the loopback interface."""

import shutil
import socket

import jax
import numpy as np
import pytest

from rsic_jax.storage.run import Run
from tests.support import TINY_CONFIG_FLAG, read_log_records, start_training, wait_for_exit

# Ten steps, in two micro-batches of 4 images. The 7 validation images need padding.
FLAGS = [
    *("--config.train.batch_size=8", "--config.train.pause_at_step=10"),
    *("--config.train.self_critical=0", "--config.train.scheduled_sampling=0"),
    "--config.train.decoder_rate=0.01",
    "--config.train.encoder_rate=0.001",
]
SHARD_PARAMETERS_FLAG = "--config.train.shard_parameters=True"
MULTI_HOST_RUN = "hosts[2]"  # each host reaches this directory through a different alias


def start_on_devices(workdir, device_count, *flags, host_count=1):
    size_flag = f"--config.train.images_per_device={4 // device_count // host_count}"
    return start_training(workdir, *FLAGS, size_flag, *flags, JAX_NUM_CPU_DEVICES=str(device_count))


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("devices")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    host_flags = [
        f"--config.hosts.coordinator=127.0.0.1:{port}",
        "--config.hosts.count=2",
        SHARD_PARAMETERS_FLAG,
    ]
    processes = [
        start_on_devices(directory / "one", 1),
        start_on_devices(directory / "two", 2),
        start_on_devices(directory / "four", 4, SHARD_PARAMETERS_FLAG),
        *(
            start_on_devices(
                directory / MULTI_HOST_RUN,
                1,
                *host_flags,
                f"--config.hosts.index={index}",
                host_count=2,
            )
            for index in (0, 1)
        ),
    ]
    try:
        for process in processes:
            wait_for_exit(process)
    finally:
        for process in processes:
            process.kill()
    return directory


@pytest.mark.parametrize("name", ["two", "four", MULTI_HOST_RUN])
def test_losses_scores_and_batch_stats_match_single_device(runs_directory, name):
    workdirs = runs_directory / name, runs_directory / "one"
    losses, expected = (
        [record["loss"] for record in read_log_records(workdir, "train")] for workdir in workdirs
    )
    assert len(losses) == 10
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
    [scores], [expected_scores] = (read_log_records(workdir, "validation") for workdir in workdirs)
    assert scores == pytest.approx(expected_scores)
    batch_stats = [
        Run(workdir).latest.read_arrays(10)["variables"]["batch_stats"] for workdir in workdirs
    ]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), *batch_stats)


def test_sharded_multi_host_checkpoint_resumes_on_single_device(runs_directory, rsic, tmp_path):
    flags = [*FLAGS, "--config.train.images_per_device=4", "--config.train.pause_at_step=11"]
    shutil.copytree(runs_directory / MULTI_HOST_RUN, tmp_path / "moved")
    assert rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path / 'moved'}", *flags)[0] == 0
    records = read_log_records(tmp_path / "moved", "train")
    assert [record["step"] for record in records] == list(range(1, 12))


def test_indivisible_batch_size_is_rejected_with_valid_sizes(tmp_path):
    process = start_on_devices(tmp_path / "run", 4, "--config.train.batch_size=10")
    errors = wait_for_exit(process, expected_status=1)
    assert "Use 8 or 12" in errors
    assert not (tmp_path / "run").exists()
