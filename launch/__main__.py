import sys

from greyreid.launch.cli import run_program

sys.exit(run_program())
