"""Installs the four source directories under the `greyreid` namespace."""

from setuptools import find_packages, setup

SOURCE_DIRECTORIES = ("kernels", "core", "cluster", "launch")

setup(
    package_dir={f"greyreid.{directory}": directory for directory in SOURCE_DIRECTORIES},
    packages=[
        f"greyreid.{package}"
        for package in find_packages(include=[f"{directory}*" for directory in SOURCE_DIRECTORIES])
    ],
)
