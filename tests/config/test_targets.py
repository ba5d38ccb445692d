import pytest

from reglab.config.targets import has_nested_target


@pytest.mark.parametrize("container", [list, tuple])
def test_nested_target_is_found_in_any_sequence(container):
    """A stored config may hold tuples, and `authorize_component` must see into them."""
    assert has_nested_target({"steps": container([{"_target_": "builtins.print"}])})
    assert not has_nested_target({"steps": container([{"name": "builtins.print"}])})
