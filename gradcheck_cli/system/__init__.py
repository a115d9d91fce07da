"""The operating system and the interpreter: processes, the disk, imports and stack frames."""
