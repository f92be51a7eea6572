"""Starts one rank's program, and tells the supervisor how it fares.

Reports go up srun's stdout and orders come down its stdin, one line each. That needs no port, works on a
full disk, and is not delayed by a network file system's cache.
"""
