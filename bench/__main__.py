"""Runs benchmarks on a GPU, and writes each one's results as a Markdown page."""

import argparse
import importlib
from pathlib import Path

import torch

from bench.cuda_measures import release_memory
from bench.report import markdown

BENCHMARKS = ["launch", "ops", "weights", "kernels", "linear_loss", "adamw", "llama", "htm", "nab", "circuits"]
BENCHMARKS += ["elementwise", "fusion", "gemm", "dispatch", "htm_scale", "predictor", "novelty", "live", "finetuning"]
BENCHMARKS += ["trainers", "head_losses", "experts", "fp8", "fp8_sizes", "fp8_training", "reading", "programs"]
BENCHMARKS += ["override"]
WITH_DATA = {"htm", "predictor", "novelty", "nab", "circuits", "fp8_training"}
MAKES_DATA = {"circuits"}
WITHOUT_GPU = {"reading", "novelty", "programs"}
WITH_PLOT = {"kernels", "fp8_training"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", help="the folder to write to")
    parser.add_argument(
        "--data", type=Path, help="the folder of reference data, with nab/, cloud/, circuits/ and text/"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {', '.join(unknown)}")
    needy = (WITH_DATA if options.data else WITH_DATA - MAKES_DATA) & set(options.names or BENCHMARKS)
    if needy and not (options.data and options.data.is_dir()):
        parser.error(f"--data must name the folder of reference data, for {', '.join(sorted(needy))}")
    if not torch.cuda.is_available() and set(options.names or BENCHMARKS) - WITHOUT_GPU:
        parser.error(f"the benchmarks need a GPU, except for {', '.join(WITHOUT_GPU)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or BENCHMARKS:
        module = importlib.import_module(f"bench.{name}")
        folders = [options.data] * (name in WITH_DATA) + [options.out] * (name in WITH_PLOT)
        page = markdown(name, module.__doc__, module.run(*folders), " --data DATA" * (name in needy))
        (options.out / f"{name}.md").write_text(page)
        print(page, flush=True)
        if name not in WITHOUT_GPU:
            release_memory()


if __name__ == "__main__":
    main()
