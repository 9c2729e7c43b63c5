"""Running a study: its tasks, its workspace, the local pool of workers and Slurm.

`study` expands a study file into tasks. `status` joins each task's files in the `workspace` with Slurm's queue, and
`policy` picks the tasks to start. `launch` hands them to `local.pool` or to `slurm.submit`. A worker holds one of the
`claims` on a task while it runs the task's code in `stages`.
"""
