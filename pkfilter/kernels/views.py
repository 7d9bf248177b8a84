"""Arrays as the kernels see them on the CPU: an address and a shape, with no negative indices.

Numba's own arrays take a few times the instructions to index and to pass, which is most of the time to compile.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, make_attribute_wrapper, models, register_model, type_callable


class View(types.Type):
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"View({dtype}, {ndim})")

    def indexed(self, index: Any) -> Any:
        """The type of an element, or with fewer indices of a smaller view."""
        left = self.ndim - (len(index) if isinstance(index, types.BaseTuple) else 1)
        return View(self.dtype, left) if left else self.dtype


@register_model(View)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: View) -> None:
        members = [("data", types.CPointer(kind.dtype)), ("shape", types.UniTuple(types.intp, kind.ndim))]
        super().__init__(manager, kind, members)


make_attribute_wrapper(View, "shape", "shape")


def _make(context: Any, builder: Any, kind: View, data: Any, shape: list[Any]) -> Any:
    view = builder.insert_value(context.get_constant_undef(kind), data, 0)
    return builder.insert_value(view, cgutils.pack_array(builder, shape), 1)


def _items(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    """The type and the value of each item of a tuple."""
    return list(zip(kind, cgutils.unpack_tuple(builder, value), strict=True))


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, list[Any]]:
    """The address at an index, and the lengths of the axes that it leaves."""
    kind, index = signature.args[:2]
    given = _items(builder, index, args[1]) if isinstance(index, types.BaseTuple) else [(index, args[1])]
    offset, *others = (context.cast(builder, value, own, types.intp) for own, value in given)
    lengths = [builder.extract_value(args[0], [1, axis]) for axis in range(1, kind.ndim)]
    for axis, length in enumerate(lengths):
        offset = builder.mul(offset, length)
        offset = builder.add(offset, others[axis]) if axis < len(others) else offset
    return builder.gep(builder.extract_value(args[0], 0), [offset], inbounds=True), lengths[len(others) :]


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda view, index: view.indexed(index) if isinstance(view, View) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda view, index, value: types.none if isinstance(view, View) else None


@type_callable(len)
def _type_len(context: Any) -> Any:
    return lambda view: types.intp if isinstance(view, View) else None


@lower_builtin(operator.getitem, View, types.Any)
def _getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, shape = _locate(context, builder, signature, args)
    if shape:
        return _make(context, builder, signature.return_type, address, shape)
    return context.unpack_value(builder, signature.return_type, address)


@lower_builtin(operator.setitem, View, types.Any, types.Any)
def _setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, _locate(context, builder, signature, args)[0])
    return context.get_dummy_value()


@lower_builtin(len, View)
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], [1, 0])


def _viewed_type(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([_viewed_type(item) for item in kind.types])  # type: ignore[attr-defined]
    assert kind.layout == "C", "a view has no strides"
    return View(kind.dtype, kind.ndim)


def _viewed(typing_context: Any, arrays: Any) -> Any:
    """The view of an array, or of each in nested tuples."""

    def convert(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            items = _items(builder, kind, value)
            return context.make_tuple(builder, _viewed_type(kind), [convert(context, builder, *item) for item in items])
        array = context.make_array(kind)(context, builder, value)
        return _make(context, builder, _viewed_type(kind), array.data, cgutils.unpack_tuple(builder, array.shape))

    return _viewed_type(arrays)(arrays), lambda context, builder, _, args: convert(context, builder, arrays, args[0])


viewed: Any = intrinsic(_viewed)
