"""Process-level support: errors, logging, files, devices, ranks and workers."""
