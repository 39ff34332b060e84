"""Writes docs/options.md from the declarations: python -m tests.helpers.option_table"""

from collections import defaultdict

from typer.main import get_command

from requant.cli.commands import app
from requant.quantizer.recipe.document import OPTION_KEYS
from tests.helpers.example import ROOT

PAGE = ROOT / "docs" / "options.md"
INTRODUCTION = """\
# Options

`--per-tensor` is the keyword `per_tensor` in [Python](python.md). Where the last column says so, it
is also the key `per-tensor` in a [recipe](recipes.md).

| Option | Effect | Commands | In a recipe |
|---|---|---|---|
"""
IN_RECIPES = {f"--{each.key}": each.form.wanted for each in OPTION_KEYS.values()}


def render():
    commands = defaultdict(list)
    for name, command in get_command(app).commands.items():
        for each in command.params:
            if each.param_type_name == "option" and not each.hidden:
                value = "" if each.is_flag else each.make_metavar(None).strip("<>")
                commands[each.opts[-1], value, each.help].append(name)
    rows = []
    for (flag, value, effect), names in sorted(commands.items()):
        in_recipe = IN_RECIPES.get(flag, "") if "quantize" in names else ""
        usage = f"{flag} {value}".strip().replace("|", r"\|")
        rows.append(f"| `{usage}` | {effect} | {', '.join(names)} | {in_recipe} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
