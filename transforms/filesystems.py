"""Empty: `linucb.io.storage` reaches object stores itself. Goes with its import in `pipeline.cli`."""
