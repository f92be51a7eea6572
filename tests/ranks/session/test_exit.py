"""How a rank that has joined its run ends."""


def test_ranks_that_exit_straight_after_their_last_save_do_not_abort(project):
    code = """
        import os, sys, torch.distributed, jobctl
        # As on a busy node: gloo's threads get the CPU late, and the GIL only when it is given up.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        torch.distributed.init_process_group("gloo")
        group = torch.distributed.group.WORLD
        sys.setswitchinterval(100)
        job = jobctl.join()
        with job.checkpoint(1) as folder:
            (folder / "weights").touch()
        job.should_save(2)
    """
    project.script(code, "resources: {gpus: 4}\nrecovery: {max_restarts: 0}")
    run = project.finish(project.submit(local=True))
    assert len(run.attempts) == 1
