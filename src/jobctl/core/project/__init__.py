"""The project as a job sees it: a copy of the snapshot, with links to all that the snapshot leaves out.

The copy lies beside the project. So `..` means the same, every node sees it, and what the job has written goes back
by renaming.
"""
