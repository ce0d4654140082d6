import pytest

from greyreid.core.config.registry import get_builtin_methods
from greyreid.core.config.schema import Section


def list_fields(section_class, prefix=""):
    for name, field in section_class.model_fields.items():
        if isinstance(field.default, Section):
            yield from list_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


@pytest.mark.parametrize("method", get_builtin_methods())
def test_every_setting_has_a_description(method):
    fields = list_fields(get_builtin_methods()[method].config_class)
    assert not [key for key, field in fields if not field.description]
