from hybrid.cli import reports
from hybrid.cli.output import JsonFlag, print_json, show


def info(as_json: JsonFlag = False) -> None:
    """Show versions, GPUs, which backends can run here, and which path calls take."""
    facts = reports.environment()
    if as_json:
        return print_json(facts)
    gpus = [f"{gpu['name']} (sm_{gpu['arch']}, PTX up to {gpu['ptx_version']})" for gpu in facts["gpus"]]
    facts["gpus"] = ", ".join(gpus)
    facts["plain_parts"] = "; ".join(f"{name} ({why})" for name, why in facts["plain_parts"].items())
    show([{"item": key.replace("_", " "), "value": value or "none"} for key, value in facts.items()])
