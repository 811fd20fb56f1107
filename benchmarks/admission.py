"""The long run of the admission simulation: uv run python -m benchmarks.admission [JOBS [TROUBLED_WORLDS]]"""

import logging
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation import chaos, jobs


def trouble(seed):
    try:
        return chaos.Chaos(seed).play()
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise


def be_quiet():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", RuntimeWarning)


def main(job_count=10_000, world_count=2000):
    with ProcessPoolExecutor(initializer=be_quiet) as pool:
        outcomes = list(pool.map(jobs.outcomes, range(job_count), chunksize=50))
        print(f"{job_count:,} jobs, each under {len(outcomes[0])} caps. None hung or left a hold.")
        for name, figure in jobs.figures(outcomes).items():
            print(f"  {name:56}{figure:.4f}", flush=True)
        happened = sum(pool.map(trouble, range(world_count), chunksize=20), Counter())
    print(f"{world_count:,} troubled worlds passed every check after every step.")
    for what, times in happened.most_common():
        print(f"  {what.strip('_').replace('_', ' '):56}{times:,}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
