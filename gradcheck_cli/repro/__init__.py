"""Writes a finding as a script that runs without this package.

A script is a header, a setup that defines `inputs` and `op`, and the experiment of the check that made the
finding. The setup is plain torch where a worker has seen that give the same inputs and outputs as the checks
had. Otherwise it uses this package's own code, which `borrowing` copies in.
"""
