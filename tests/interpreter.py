"""Adjustments to Triton's interpreter."""

import dataclasses
import gc

from triton.language import core, semantic
from triton.runtime import interpreter


def accept_new_numpy():
    """Triton 3.6 takes int() of an array of one element for a loop's bound, which numpy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


def speed_up():
    """Spares it work that has no effect or that it repeats, which is most of its time."""
    # It checks each integer operation for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language again at every call of a device function. Once a launch is enough for each module.
    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, run_afresh
    _remember_types()
    gc.set_threshold(20_000)  # its many small objects set off full collections, over all that torch has imported


def _remembering(function, key):
    known = {}

    def remembered(*args):
        if (found := known.get(name := key(*args))) is None:
            found = known[name] = function(*args)
        return found

    return remembered


def _remembering_fields(owner, key):
    """From the arguments of a constructor, the attributes that it sets."""
    init = owner.__init__

    def fields(*args):
        init(made := object.__new__(owner), *args)
        return vars(made)

    return _remembering(fields, key)


def _remember_types():
    """It derives the type and the shape of each result afresh. The first of a kind still gets Triton's checks."""
    block_fields = _remembering_fields(
        core.block_type, lambda element, shape: (element.name, *[getattr(size, "value", size) for size in shape])
    )
    # A block's name is <shape, element>, so all tensors of one shape get the same object as their shape.
    tensor_fields = _remembering_fields(core.tensor, lambda handle, type: type.name.rpartition(",")[0])
    broadcast = semantic.TritonSemantic.broadcast_impl_value

    def init_block(self, element_ty, shape):
        self.__dict__.update(block_fields(element_ty, shape), element_ty=element_ty)

    def init_tensor(self, handle, type):
        self.__dict__.update(tensor_fields(None, type), handle=handle, type=type, dtype=type.scalar)

    def broadcast_unless_alike(self, lhs, rhs):
        return (lhs, rhs) if lhs.shape is rhs.shape else broadcast(self, lhs, rhs)

    core.block_type.__init__, core.tensor.__init__ = init_block, init_tensor
    semantic.TritonSemantic.broadcast_impl_value = broadcast_unless_alike
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype, lambda type: type.name)
