"""Follows a process of a Ray job: the tasks that it runs, and the work that they wait for.

`hooks/ray.py` feeds these modules, and `tasks.TaskBook` writes the result to the journal. `jobs`
ties a worker to the job of its driver.
"""
