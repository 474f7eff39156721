import pytest

from sps_triton.hosts.patching import Host


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


@pytest.fixture
def library():
    class Library:
        def method(self, x):
            """Its own words."""
            return x

        @staticmethod
        def static(x):
            return x

    return Library


def test_a_patch_wraps_methods_static_methods_and_single_instances(library):
    host, special = Host("torch"), library()
    host.patch(library, "method", doubled)
    host.patch(library, "static", doubled)
    host.patch(special, "method", doubled)
    host.require(special, "method")
    assert (library().method(1), library().static(x=1), special.method(1)) == (2, 2, 4)
    assert library.method.__doc__ == "Its own words."


def test_a_missing_name_is_an_error_only_once_it_is_required(library):
    host = Host("torch")
    host.patch(library, "optional", doubled, needed=False)
    host.require()
    host.patch(library, "gone", doubled)
    with pytest.raises(RuntimeError, match=r"no Library.gone, Library.lost, .* use torch 2.11 to"):
        host.require(library(), "method", "lost")


@pytest.mark.parametrize("changed", [lambda self, x, y=0: x + y, lambda self, z: z, lambda self: 3])
def test_a_method_whose_arguments_changed_is_left_alone_and_is_an_error_for_us(library, changed):
    host, library.method = Host("torch"), changed
    host.patch(library, "method", lambda original, self, x: 2 * original(self, x))
    assert library.method is changed
    with pytest.raises(RuntimeError, match=r"no Library\.method with the known arguments"):
        host.require()
