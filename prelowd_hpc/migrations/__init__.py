"""Reading what earlier releases stored. No other package knows that there were earlier formats.

Each function takes plain values as they were read from a file, and returns what this release would have written.
Files on disk are not rewritten.

| module | what it upgrades |
|---|---|
| `studies` | a stored study, and the defaults of a workspace that an earlier release began |
| `files` | a study's descriptions of the user's data files |
| `task_ids` | the settings that a task's id hashes, so that finished work is found again |
| `models` | the header of a model file |
| `results` | a run's errors |
| `outputs` | a workspace's tables and report, which had no record of their files |
| `plugins` | the imports of a user's plugin, whose text a study stores |

`tests/data/format-*.tar.xz` hold workspaces that those releases wrote.
"""
