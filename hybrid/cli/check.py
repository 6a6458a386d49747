from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hybrid import ptx
from hybrid.cli.output import JsonFlag, print_json, show
from hybrid.ptx import source


def check(
    file: Annotated[Path, typer.Argument(help="A .ptx or a .cu file.")],
    arch: Annotated[str | None, typer.Option(help="Such as sm_80. [default: sm_90, or the file's if higher]")] = None,
    max_registers: Annotated[int | None, typer.Option(help="The most registers a thread may use.")] = None,
    as_json: JsonFlag = False,
    defines: Annotated[list[str] | None, typer.Option("--define", "-D", help="NAME or NAME=VALUE.")] = None,
    names: Annotated[list[str] | None, typer.Option("--name", help="C++: a template, as in 'scale<float>'.")] = None,
    include_dirs: Annotated[
        list[Path] | None, typer.Option("--include", "-I", help="C++: a folder of headers.")
    ] = None,
    flags: Annotated[list[str] | None, typer.Option("--flag", help="C++: a flag for NVRTC.")] = None,
) -> None:
    """Build PTX or CUDA C++ without a GPU, and show its errors, registers, shared and local memory, and spills."""
    macros = {name: value if equals else "1" for name, equals, value in (each.partition("=") for each in defines or ())}
    is_cuda = source.is_cuda(source.read_file(file), file)
    if not is_cuda and (names or include_dirs or flags):
        raise ValueError(f"--name, --include and --flag are for CUDA C++, which {file} is not")
    options = ptx.JitOptions(max_registers=max_registers, target=arch if is_cuda else None)
    try:
        if is_cuda:
            log = ptx.check_cuda(
                file, options, macros, names=names or (), include_dirs=include_dirs or (), flags=flags or ()
            )
        else:
            log = ptx.check(file, arch, options, macros)
    except ptx.PtxError as error:
        if not as_json:
            raise
        log = error.log
    kernels = [{"kernel": name, **asdict(usage)} for name, usage in log.resources().items()]
    if as_json:
        print_json({"ok": not log.has_errors, "kernels": kernels, "diagnostics": list(map(asdict, log.diagnostics))})
        raise typer.Exit(log.has_errors)
    for item in log.diagnostics:
        if item.severity == "warning" or item.file:
            print(item)
    advice = " Name the instances of templates with --name." if is_cuda else ""
    show(kernels) if kernels else print(f"It assembles, but has no kernel.{advice}")
