"""gradcheck-doctor watch: the command's side, and the side that runs inside the script."""
