"""From the declarations of options to the parameters that typer reads off a command."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, Literal

import typer

from requant.options import Options
from requant.support.declarations import Declaration, declarations

Command = Callable[..., None]


# A file that cannot be read is refused input, not a wrong call: the parser must not check.
def argument(help: str, metavar: str) -> object:
    return typer.Argument(help=help, metavar=metavar, readable=False, show_default=False)


def path_option(help: str, metavar: str = "PATH", *names: str) -> object:
    return typer.Option(*names, help=help, metavar=metavar, readable=False, show_default=False)


def taking(options: type[Options], unlisted: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each of `options`. Its keywords get those that were used."""
    declared = declarations(options)

    def with_flags(command: Command) -> Command:
        @wraps(command)
        def parsing(**arguments: Any) -> None:
            used = {key: given for key in declared if (given := arguments.pop(key))}
            command(**arguments, **{key: _parse(declared[key], used[key]) for key in used})

        *own, _keywords = signature(command).parameters.values()
        flags = (_parameter(each, hidden=key in unlisted) for key, each in declared.items())
        parameters = [*own, *flags]
        vars(parsing)["__signature__"] = signature(command).replace(parameters=parameters)
        parsing.__annotations__ = {each.name: each.annotation for each in parameters}
        return parsing

    return with_flags


def _parameter(option: Declaration, hidden: bool) -> Parameter:
    flag = typer.Option(
        f"--{option.key}",
        help=option.help.text,
        metavar=option.help.metavar or option.form.metavar or None,
        show_default=False,
        hidden=hidden,
    )
    literal: Any = Literal  # these annotations exist only at run time
    annotated: Any = Annotated
    words = literal[tuple(option.choices)] if option.choices else list[str]
    annotation = annotated[bool if option.is_flag else words, flag]
    return Parameter(option.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse(option: Declaration, given: bool | str | list[str]) -> object:
    return option.parse(given) if isinstance(given, list) else given
