"""The checksums that a folder's files are known to have, such as those in ``loadstone.json``."""
