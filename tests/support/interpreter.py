"""Makes Triton's interpreter several times faster. It still does the same NumPy operations.

Most of its time goes on type rules, which turn each operation of a kernel into calls to a builder
that does the arithmetic. Those calls follow from the operands' types and constants alone, so they
are recorded the first time and replayed from then on.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

BUILDER = interpreter.interpreter_builder
# The builder's calls that take no tensor and are no constants.
VARYING = {"create_get_program_id", "create_get_num_programs"}


class Recording:
    """A builder that notes the calls that it passes on, less those whose results are constants."""

    def __init__(self, operands):
        self.values, self.calls = [operand.handle for operand in operands], []

    def __getattr__(self, name):
        member = getattr(BUILDER, name)
        if not name.startswith("create_"):
            return member

        def noted(*arguments):
            result = member(*arguments)
            found = enumerate(map(self.place_of, arguments))
            places = [(index, place) for index, place in found if place is not None]
            if places or name in VARYING:
                self.calls.append((name, [*arguments], places))
                self.values.append(result)
            return result

        return noted

    def place_of(self, value):
        places = (place for place, each in enumerate(self.values) if each is value)
        return None if value is None else next(places, None)

    def replayer(self, result):
        calls, place = self.calls, self.place_of(result.handle)
        fields = vars(result).copy()

        def replay(values):
            for name, given, places in calls:
                arguments = given.copy()
                for index, source in places:
                    arguments[index] = values[source]
                values.append(getattr(BUILDER, name)(*arguments))
            tensor = object.__new__(tl.tensor)
            tensor.__dict__ = fields.copy()
            if place is not None:
                tensor.handle = values[place]
            return tensor

        return replay


def replayed(builtin):
    replayers = {}

    def call(*arguments, _semantic=None, **named):
        if _semantic is not None:  # It is part of another operation.
            return builtin(*arguments, **named, _semantic=_semantic)
        given, key, values = (*arguments, *named.values()), [*named], []
        for each in given:
            if type(each) is tl.tensor:
                key.append(each.type.name)
                values.append(each.handle)
            else:
                key.append((repr(each),))
        if replay := replayers.get(key := tuple(key)):
            return replay(values)
        # Copies, so that an operand that is given twice has two places.
        given = [_apart(each) if type(each) is tl.tensor else each for each in given]
        recording = Recording(each for each in given if type(each) is tl.tensor)
        semantic = type(interpreter.interpreter_semantic)(recording)
        named = dict(zip(named, given[len(arguments) :], strict=True))
        result = builtin(*given[: len(arguments)], **named, _semantic=semantic)
        if type(result) is tl.tensor and all(map(_is_keyed, given)):
            replayers[key] = recording.replayer(result)
        return result

    return call


def _apart(tensor):
    handle = tensor.handle
    return tl.tensor(TensorHandle(handle.data, handle.dtype), tensor.type)


def _is_keyed(argument):
    """Whether a key says all about an argument. It does not about a tensor inside a tuple."""
    if isinstance(argument, list | tuple | tl.tuple):
        return not any(isinstance(each, tl.tensor) or not _is_keyed(each) for each in argument)
    return not isinstance(getattr(argument, "value", None), tl.tensor)


@cache
def hasten_interpreter():
    """Changes the interpreter for the rest of this process, which can then compile no kernel."""
    # It works out overflow checks that it then ignores.
    BUILDER.options = replace(BUILDER.options, sanitize_overflow=False)
    interpreter._patch_attr = lambda owner, name, builtin, builder, scope: setattr(
        owner, name, replayed(builtin)
    )
    # It sets itself up at every launch and at every call of one kernel from another.
    for function in (replayed, tl.standard.cdiv.fn):
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    numpy_type, known = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda kind: (
        known.get(kind.name) or known.setdefault(kind.name, numpy_type(kind))
    )
    # Padding rows are computed from whatever the arena holds, which may overflow.
    launch = interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = np.errstate(all="ignore")(launch)
    # It copies the arguments to the host, where they are already, and back.
    interpreter.GridExecutor._init_args_hst = lambda self, *given: given
    interpreter.GridExecutor._restore_args_dev = lambda *given: None
