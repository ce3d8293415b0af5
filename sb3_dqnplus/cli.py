"""The `dqnplus` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import os
import sys


def _resume(args: argparse.Namespace) -> None:
    from sb3_dqnplus.zoo.resume import resume

    resume(args.run_dir, args.progress, args.device, args.actors)


def _report(args: argparse.Namespace) -> None:
    from sb3_dqnplus.reporting import make_report

    print(make_report(*args.run_dirs, output=args.output).path)


def _export(args: argparse.Namespace) -> None:
    from sb3_dqnplus.export import export_file

    print(export_file(args.model, args.output, args.vec_normalize))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dqnplus", epilog="These run code from the files they open: trust them.")
    commands = parser.add_subparsers(required=True, dest="command")

    resume = commands.add_parser("resume", help="finish an rl-zoo3 run from its checkpoint")
    resume.add_argument("run_dir", metavar="RUN_DIR", help="such as logs/dqnplus/CartPole-v1_1")
    resume.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    resume.add_argument("--device", help="by default, the run's own")
    resume.add_argument("--actors", type=int, metavar="N", help="by default, the run's own `n_actors`")
    resume.set_defaults(run=_resume)

    report = commands.add_parser("report", help="turn runs into an HTML page")
    report.add_argument(
        "run_dirs", metavar="RUN_DIR", nargs="+", help="a checkpoint_dir, a zoo run, or a folder of them"
    )
    report.add_argument("-o", "--output", metavar="FOLDER", help="by default, the first run's folder")
    report.set_defaults(run=_report)

    export = commands.add_parser("export", help="write a model's Q-network as ONNX")
    export.add_argument("model", metavar="MODEL.zip")
    export.add_argument("output", metavar="OUT.onnx")
    export.add_argument("--vec-normalize", metavar="FILE.pkl", help="statistics to build in, if not the model's own")
    export.set_defaults(run=_export)
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    sys.path.append(os.getcwd())  # `python -m rl_zoo3.train` found the user's envs and wrappers there.
    try:
        args.run(args)
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"dqnplus {args.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
