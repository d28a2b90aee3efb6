"""Host memory usage (RSS) during a long run."""

import numpy as np
import psutil
from cluster import SINGLE_STAGE_OVERRIDES, Cluster, read_last_logged_step

from helpers import create_tiny_flags


def test_host_memory_is_stable_over_5000_steps_with_saves_and_evaluations(
    photo_directory, tmp_path
):
    settings = {"steps": 5100, "log_every": 10, "eval_every": 50, "checkpoint_every": 50}
    flags = create_tiny_flags(
        photo_directory, tmp_path, ema_decay=0.9, **settings, **SINGLE_STAGE_OVERRIDES
    )
    rss_megabytes = []
    with Cluster(flags) as cluster:
        process = psutil.Process(cluster.processes[0].pid)
        for step in range(10, 5001, 10):
            cluster.wait_until(lambda step=step: read_last_logged_step(tmp_path) >= step)
            rss_megabytes.append(process.memory_info().rss / 1e6)
        assert cluster.wait() == [0]
    # A save or an evaluation temporarily allocates about 10 MB, so the minimum measures leaks.
    min_rss = np.reshape(rss_megabytes, (5, -1)).min(axis=1)
    print("Minimum RSS in MB per 1,000 steps:", min_rss)
    # The first 1,000 steps fill caches. Leaking every later batch would add about 4%.
    assert min_rss[-1] - min_rss[1] < 0.015 * min_rss[1]
