"""No import circles, counting the imports inside functions and under TYPE_CHECKING."""

import graphlib

import grimp

# Circles that remain to be removed, each as one of its imports. Add none.
EXEMPT = [
    ("rankwise.comm.backends._scheduling.work", "rankwise.comm.backends._scheduling.scheduler"),
]


def test_no_modules_or_folders_import_each_other():
    graph = grimp.build_graph("rankwise", cache_dir=None)
    for importer, imported in EXEMPT:
        if {importer, imported} <= graph.modules:
            graph.remove_import(importer=importer, imported=imported)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the circle
    # Two folders can import each other although no two of their modules do.
    assert [found for module in graph.modules if (found := graph.nominate_cycle_breakers(module))] == []
