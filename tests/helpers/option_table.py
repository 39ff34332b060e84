"""Writes docs/options.md from the declarations: python -m tests.helpers.option_table"""

from collections import defaultdict

from requant import options
from requant.quantizer.recipe.document import OPTION_KEYS
from requant.support.declarations import declarations
from tests.helpers.example import ROOT

PAGE = ROOT / "docs" / "options.md"
INTRODUCTION = """\
# Options

`--per-tensor` is the keyword `per_tensor` in [Python](python.md). Where the last column says so, it
is also the key `per-tensor` in a [recipe](recipes.md).

| Option | Effect | Commands | In a recipe |
|---|---|---|---|
"""
COMMANDS = {
    "quantize": options.QuantizeCommandOptions,
    "convert": options.ConvertOptions,
    "run": options.RunOptions,
    "compare": options.CompareOptions,
    "verify": options.VerifyOptions,
    "explain": options.ExplainOptions,
    "inspect": options.InspectOptions,
}


def render():
    takers = defaultdict(list)
    for command, table in COMMANDS.items():
        for each in declarations(table).values():
            value = r"\|".join(each.choices) or each.help.metavar or each.form.metavar
            in_recipe = each.form.wanted if each in OPTION_KEYS.values() else ""
            takers[f"--{each.key} {value}".strip(), each.help.text, in_recipe].append(command)
    rows = [
        f"| `{usage}` | {effect} | {', '.join(commands)} | {in_recipe} |\n"
        for (usage, effect, in_recipe), commands in sorted(takers.items())
    ]
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
