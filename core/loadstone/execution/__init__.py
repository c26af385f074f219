"""Running a plan: each needed byte is read once, converted in blocks, and written in place."""
