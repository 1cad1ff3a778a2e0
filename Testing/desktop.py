"""The script that run.py executes in desktop Slicer. It runs pytest, imported from a directory outside Slicer."""

import importlib
import os
import sys
from pathlib import Path

import slicer

result_path, pytest_directory, *arguments = os.environ["SPAEM_SCRIPT"].split("\n")
sys.path.append(pytest_directory)
os.chdir(Path(pytest_directory).parents[1])
# Slicer's own streams lead to its error log, which the tests watch.
sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
status = int(importlib.import_module("pytest").main(["-p", "no:cacheprovider", "--capture=sys", *arguments]))
Path(result_path).write_text(str(status))
slicer.util.exit(status)
