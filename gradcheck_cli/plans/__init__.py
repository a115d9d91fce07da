"""What to check and how: the form that specs, watched calls and the Python API all reduce to."""
