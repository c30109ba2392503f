"""No import circles, counting the imports inside functions and under TYPE_CHECKING."""

import graphlib
import os.path

import grimp

# Circles that remain to be removed, each as one of its imports. Add none.
EXEMPT = [
    ("rankwise.comm.backends._scheduling.work", "rankwise.comm.backends._scheduling.scheduler"),
    ("rankwise.logging._model.records", "rankwise.logging._model.profile"),
]


def test_no_modules_or_folders_import_each_other():
    graph = grimp.build_graph("rankwise", cache_dir=None)
    modules, siblings = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for importer in graph.modules:
        for imported in graph.find_modules_directly_imported_by(importer):
            if (importer, imported) in EXEMPT:
                continue
            modules.add(importer, imported)
            paths = importer.split("."), imported.split(".")
            depth = len(os.path.commonprefix(paths)) + 1  # where the two paths part
            siblings.add(*(".".join(path[:depth]) for path in paths if len(path) >= depth))
    modules.prepare()  # raises CycleError, which lists the circle
    siblings.prepare()
