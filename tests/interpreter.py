"""Adjustments to Triton's interpreter."""

import dataclasses

from triton.runtime import interpreter


def accept_new_numpy():
    """Triton 3.6 takes int() of an array of one element for a loop's bound, which numpy refuses from 2.4 on."""
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


def speed_up():
    """Spares it two kinds of work that have no effect, and that take two thirds of its time."""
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
