"""Compiles a renderer that is specialised for the fields seen so far in a message type.

Its message class has no other field, so a message with one re-serializes to different bytes and goes to the
fallback. The generated source contains only field numbers and generated names, and no text from the wire or
from a schema.
"""

from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message_factory import GetMessageClass

from yarnsniff.schema.json_codec.field_converter import FLOAT_CONVERTERS, FieldConverter, JsonConverter
from yarnsniff.schema.message_pool import MessagePool
from yarnsniff.schema.views import DescriptorBuilder

# Each field's converter, with the layout of its message if that is inlined.
type FieldLayout = tuple[tuple[FieldConverter, FieldLayout | None], ...]

_RENDERER_TEMPLATE = """
def render(data):
    m0 = parse(data)
    m0.DiscardUnknownFields()
    if m0.SerializeToString() != data:
        return fallback(data)
    json = b"{%%b}" %% %s
    release(m0)
    return json
"""


def compile_renderer(message: Descriptor, layout: FieldLayout, fallback: JsonConverter) -> JsonConverter:
    """Return a function that renders bodies with the fields of `layout`, and passes others to `fallback`."""
    pool = MessagePool(GetMessageClass(_build_descriptor(message, layout)))
    namespace: dict[str, Any] = {
        "parse": pool.parse,
        "release": pool.release,
        "fallback": fallback,
        "join": b"".join,
    }
    exec(_RENDERER_TEMPLATE % _generate_fields(layout, 0, namespace), namespace)
    render: JsonConverter = namespace["render"]
    return render


def _build_descriptor(message: Descriptor, layout: FieldLayout) -> Descriptor:
    """Build a type with only the fields of `layout`, named `f<number>`."""
    builder = DescriptorBuilder(message)
    for converter, inner_layout in layout:
        name = f"f{converter.field.number}"
        if inner_layout is None or converter.field.message_type is None:
            builder.add_flat_field(converter.field, name)
        else:
            builder.add_field(
                converter.field, name, _build_descriptor(converter.field.message_type, inner_layout)
            )
    return builder.build()


def _generate_fields(layout: FieldLayout, depth: int, namespace: dict[str, Any]) -> str:
    """Return an expression for the JSON members of the message `m<depth>`. Add constants to `namespace`."""
    parts = "".join(
        f"{_generate_field(converter, inner_layout, depth, namespace)}, "
        for converter, inner_layout in layout
    )
    return f"join(({parts}))[1:]"


def _generate_field(
    converter: FieldConverter, inner_layout: FieldLayout | None, depth: int, namespace: dict[str, Any]
) -> str:
    """Return an expression for `,"name":value` of one field, which is empty if the field is absent."""
    field = converter.field
    value, has_field = f"m{depth}.f{field.number}", f"m{depth}.HasField('f{field.number}')"
    name = f"c{len(namespace)}"
    if inner_layout is not None:
        namespace[name] = converter.json_prefix + b"{%b}"
        members = _generate_fields(inner_layout, depth + 1, namespace)
        return f"{name} % {members} if {has_field} and (m{depth + 1} := {value}) else b''"
    if converter.template:
        namespace[name], json = converter.template, f"{name} % v"
    elif field.cpp_type in FLOAT_CONVERTERS and not field.is_repeated:
        namespace[name], namespace[f"{name}_"] = (converter.json_prefix, FLOAT_CONVERTERS[field.cpp_type])
        json = f"{name} + {name}_(v)"
    else:
        namespace[name], json = converter.convert, f"{name}(v)"
    is_present = f"(v := {value})" if field.is_repeated else f"(v := {value}) or {has_field}"
    return f"{json} if {is_present} else b''"
