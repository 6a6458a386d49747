"""The kernels and variables that a module declares."""

import functools
import re
from collections.abc import Iterable, Mapping

from hybrid.ptx import cxx_names
from hybrid.ptx.cxx_names import Names
from hybrid.ptx.cxx_types import typed_signature, typed_variable
from hybrid.ptx.signature import Signature, declared_signature, entries
from hybrid.ptx.variables import BYTES, Variable, declared_variables

# String literals, the tables of the math library, and CCCL's empty objects.
_NOT_THE_USERS = re.compile(r"\$str|__(?:nv|cccl|cudart|unnamed|const)_|__const\$|(?:cuda|cub|thrust)::")


class Contents:
    """`code` is PTX without comments. A binary adds `kernels` and `variables` of which only the symbols are known.

    For CUDA C++, `cxx_types` has the types that the symbols do not tell, and `expressions` the user's names.
    """

    def __init__(
        self,
        code: str,
        kernels: Iterable[str] = (),
        variables: Iterable[str] = (),
        expressions: Mapping[str, str] | None = None,
        cxx_types: Mapping[str, str] | None = None,
    ) -> None:
        self._code, self._expressions, self._cxx_types = code, expressions, cxx_types
        self._entries = dict.fromkeys(kernels) | entries(code)
        self._untyped_variables = dict.fromkeys(variables, BYTES)
        self.kernel_names = Names(self._entries, expressions)

    @functools.cached_property
    def listed_kernels(self) -> dict[str, str]:
        """By symbol, the name under which the module lists a kernel."""
        return {symbol: symbol for symbol in self._entries} if self._cxx_types is None else self.kernel_names.titles

    def signature(self, symbol: str) -> Signature | None:
        if not (entry := self._entries.get(symbol)):
            return None
        if self._cxx_types is None:
            return declared_signature(*entry)
        declaration = self._cxx_types.get(symbol) or cxx_names.demangle(symbol)
        return typed_signature(declared_signature(*entry), cxx_names.parse(declaration).parameters)

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        types = self._cxx_types or {}
        return {
            symbol: typed_variable(variable, types.get(symbol))
            for symbol, variable in (self._untyped_variables | declared_variables(self._code)).items()
            if not _NOT_THE_USERS.match(cxx_names.demangle(symbol))
        }

    @functools.cached_property
    def variable_names(self) -> Names:
        return Names(self.variables, self._expressions)
