"""Files and folders that are read by byte range, wherever they are."""
