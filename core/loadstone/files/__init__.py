"""Where a checkpoint's bytes come from: files, folders, and the JSON beside the weights."""
