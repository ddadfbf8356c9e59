"""Fail if any modules import each other in a cycle, counting imports inside functions too."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("tvmsched", "schedules", "topi_ext", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"These modules import each other: {' <- '.join(error.args[1])}")
