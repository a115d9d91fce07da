"""Records a program's torch calls, so that any part of them can be run again as an ordinary function."""
