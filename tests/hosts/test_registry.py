import importlib
import sys

import pytest

from sps_triton.hosts import registry
from sps_triton.hosts.registry import Host
from tests import patch_table

SOURCE = '''
__version__ = "3.0"

class Tool:
    def method(self, x):
        """Its own words."""
        return x

    @staticmethod
    def static(x):
        return x

def function(x):
    return x
'''


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A library that is not imported yet."""
    name = tmp_path.name
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "SEAMS", [])
    yield Host(name)
    sys.modules.pop(name, None)


def test_the_docs_list_every_seam():
    assert patch_table.PAGE.read_text() == patch_table.page(), "run: python -m tests.patch_table"


def test_a_patch_takes_its_place_whether_the_host_is_imported_before_or_after(host):
    host.patch(f"{host.package}:Tool.method", why="")(doubled)
    host.patch(f"{host.package}:function", why="")(doubled)
    assert host.package not in sys.modules
    library = importlib.import_module(host.package)
    host.patch(f"{host.package}:Tool.static", why="")(doubled)
    special = library.Tool()
    host.replaces("Tool", "method", why="").wrap(special, doubled)
    host.require()
    tool = library.Tool()
    assert (tool.method(1), tool.static(x=1), library.function(1), special.method(1)) == (2, 2, 2, 4)
    assert library.Tool.method.__doc__ == "Its own words."


@pytest.mark.parametrize("where", [":Tool.gone", ":Moved.gone", ".moved:Tool.gone"])
def test_a_missing_name_is_an_error_only_once_it_is_required(host, where):
    host.patch(host.package + where, why="", otherwise="Nothing.")(doubled)
    host.require()
    host.patch(host.package + where, why="")(doubled)
    with pytest.raises(
        RuntimeError, match=r"3\.0 has changed or removed \w+\.gone, which .* update sps-triton"
    ):
        host.require()


def test_the_names_of_an_object_are_checked_on_that_object(host):
    tool = importlib.import_module(host.package).Tool()
    host.uses("Tool", "method", why="").require(tool)
    with pytest.raises(RuntimeError, match=r"removed Tool\.lost, which"):
        host.uses("Tool", "method", "lost", why="").require(tool)
    with pytest.raises(RuntimeError, match=r"removed Tool\.method, which"):
        host.uses("Tool", "method", why="").wrap(tool, lambda original: None)


@pytest.mark.parametrize("changed", [lambda self, x, y=0: x + y, lambda self, z: z, lambda self: 3])
def test_a_method_whose_arguments_changed_is_left_alone_and_is_an_error_for_us(host, changed):
    tool = importlib.import_module(host.package).Tool
    tool.method = changed
    host.patch(f"{host.package}:Tool.method", why="")(lambda original, self, x: 2 * original(self, x))
    assert tool.method is changed
    with pytest.raises(RuntimeError, match=r"changed or removed Tool\.method"):
        host.require()


def test_a_release_below_the_floor_is_refused_and_no_release_is_too_new(host, monkeypatch):
    monkeypatch.setitem(registry.FLOORS, host.package, "0.20.4")
    host.require()
    monkeypatch.setitem(registry.FLOORS, host.package, "10.1")
    with pytest.raises(RuntimeError, match=r"needs \w+ 10\.1 or later, not 3\.0"):
        host.require()


def test_a_vendors_build_of_the_oldest_release_is_accepted(host, monkeypatch):
    monkeypatch.setitem(registry.FLOORS, host.package, "2.11")
    library = importlib.import_module(host.package)
    library.__version__ = "2.11.0a0+1a2b3c.nv26.01"
    host.require()
    library.__version__ = "2.10.0a0+1a2b3c.nv25.11"
    with pytest.raises(RuntimeError, match=r"needs \w+ 2\.11 or later"):
        host.require()
