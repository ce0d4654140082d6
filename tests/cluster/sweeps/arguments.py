from tests.support import TINY


def make_sweep_arguments(data, output_directory, space, *extra_arguments):
    """Return the arguments of `greyreid` for a sweep of a tiny model."""
    arguments = ["sweep", "greyreid", "--data", data, "--out", output_directory, "--space", space]
    return [*arguments, *TINY, "data.val_fraction=0.25", *extra_arguments]
