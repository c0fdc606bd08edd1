"""A trainer's use of a pool on the tests' cluster, in whose network this program must run.

Its arguments name a function. Where the test must look or act, that prints a line and reads one.
"""

import asyncio
import pickle
import sys

import pytest

from terminalbench import Episode, Fault, Pool, UsageError

SECRET = "made-up-token-for-the-task"


async def pause(word):
    print(word, flush=True)
    await asyncio.to_thread(input)


async def lose_a_worker(results):
    options = {"executor": "ray", "env": "native", "overcommit": 2, "pass_env": ["MY_TOKEN"]}
    async with Pool("tasks", ready=1, results_dir=results, **options) as pool:
        first = await pool.reset("small")
        assert isinstance(first, Episode) and "42" in first.instruction and not first.done
        seen = await first.run(f"echo 42 > answer; echo {SECRET}; (exit 3)")
        assert seen.exit_code == 3 and first.observation == seen
        with pytest.raises(UsageError, match="2 waits"):
            await first.step("a", wait=[1, 2])
        with pytest.raises(TypeError):
            await first.step(unknown=1)
        snapshot, branch = pickle.loads(pickle.dumps(await first.snapshot())), await first.fork()
        await first.run("rm answer")
        result = await first.finish()
        assert (result.reward, (await branch.finish()).reward) == (0, 1)
        assert await first.finish() == result
        kept = (first.directory / "trajectory.json").read_text()
        assert "echo 42" in kept and SECRET not in kept
        with pytest.raises(UsageError, match="has ended"):
            await first.step()
        with pytest.raises(UsageError, match=r"9 sandboxes at once need 4\.5 CPUs.*has 4"):
            await pool.reset_batch(["small"] * 9)

        # These fill the cluster, so the sandbox that waits for the other task must give way.
        batch = await pool.reset_batch(["twin"] * 8)
        await asyncio.gather(*(episode.close() for episode in batch.episodes))
        batch = await pool.reset_batch([snapshot] * 8)
        await pause("full")

        ended = await batch.finish()
        lost = [one for one in ended if isinstance(one, Fault)]
        assert len(lost) == 4 and all("worker was lost" in fault.message for fault in lost)
        assert [one.reward for one in ended if one not in lost] == [1] * 4
        gone = batch.episodes[ended.index(lost[0])]
        with pytest.raises(Fault, match="worker was lost"):
            await gone.run("true")
        assert gone.done

        left_open = await pool.reset("small")
        await left_open.step("sleep 98764\n")
        await pause("open")
    assert left_open.done
    await pause("closed")


async def share_the_cluster():
    """Another user leaves each node 0.5 CPUs, which is room for two episodes, but for no block."""
    import ray

    ray.init("auto")
    ray.util.placement_group([{"CPU": 1.5}] * 2, "STRICT_SPREAD").wait()
    async with Pool("tasks", executor="ray", env="native", overcommit=4) as pool:
        await pool.prepare("small", 4)
        episodes = (await pool.reset_batch(["small"] * 4)).episodes
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.reset("small"), 1)

        first = episodes[0]
        await first.run("echo 42 > /tmp/kept; NAME=answer")
        forking = asyncio.create_task(first.fork())  # It waits for room, and its clock with it.
        await asyncio.sleep(0.5)
        used = (await first.snapshot()).progress.seconds
        await next(one for one in episodes if one._worker is not first._worker).close()
        assert (await first.snapshot()).progress.seconds == used
        branch = await forking
        assert branch._worker is not first._worker
        await branch.run("cp /tmp/kept $NAME")
        assert (await branch.finish()).reward == 1

        await asyncio.gather(*(episode.close() for episode in episodes))
        pair = (await pool.reset_batch(["gpu"] * 2)).episodes
        seen = {(await episode.run("ls /dev/gpu*")).output.strip() for episode in pair}
        assert seen == {"/dev/gpu0", "/dev/gpu1"}
    assert ray.is_initialized()


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
