import pytest

from sps_triton.adapters.patching import Host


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
    host, special = Host("torch", "2.11 to 2.13"), library()
    host.patch(library, "method", doubled)
    host.patch(library, "static", doubled)
    host.patch(special, "method", doubled)
    host.require(special, "method")
    assert (library().method(1), library().static(x=1), special.method(1)) == (2, 2, 4)
    assert library.method.__doc__ == "Its own words."


def test_a_missing_name_is_an_error_only_once_it_is_required(library):
    host = Host("torch", "2.11 to 2.13")
    host.patch(library, "optional", doubled, needed=False)
    host.require()
    host.patch(library, "gone", doubled)
    with pytest.raises(RuntimeError, match=r"no Library.gone, Library.lost, .* use torch 2.11 to 2.13"):
        host.require(library(), "method", "lost")
