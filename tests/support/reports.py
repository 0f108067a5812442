"""Write run folders with chosen metrics, and open reports in a real browser."""

import contextlib
import os
import shutil

from megatron_rl.config.top_level import TopLevel
from megatron_rl.monitor.record import RunRecord

HOSTILE = '"><img src=x onerror="document.title=1"><script>document.title=1</script>'


def record_run(folder, metrics, first_step=1, **settings):
    """Write a run's config and metrics as a run does, without training. Return the folder.

    Args:
        folder: The run's folder.
        metrics: The list of each metric's values, by its name. A step with None lacks the metric.
        first_step: The step of the first values.
        **settings: The config's sections. As for a user's own loop, none is required.
    """
    folder.mkdir(parents=True)
    config = TopLevel.model_validate(
        {"model": {"path": "tiny"}} | settings | {"output_dir": folder}
    )
    with contextlib.closing(RunRecord(config, completed_steps=0, finished=False)) as record:
        for step, values in enumerate(zip(*metrics.values(), strict=True), first_step):
            row = dict(zip(metrics, values, strict=True)) | {"step": step}
            record.append({name: value for name, value in row.items() if value is not None})
    return folder


@contextlib.contextmanager
def browser_page(width=1280):
    """Yield an empty page of a headless Chromium that has no network."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "install Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.geteuid() != 0
        )
        yield browser.new_page(offline=True, viewport={"width": width, "height": 800})
