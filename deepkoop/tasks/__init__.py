"""The command's tasks, one per module.

``task=NAME`` calls the ``_target_`` of ``conf/task/NAME.yaml`` with a ``JobContext`` and that
file's options. A task computes a result, saves it, and returns what ``assess_result`` finds.
``task=evaluate`` calls ``assess_result`` on a loaded result.
"""
