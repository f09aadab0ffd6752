"""The errors that mean bad input rather than a fault in the library."""

from autostrategy.utils.terminal import Lines


class PrintableError(Exception):
    """Its text is safe to print, whatever names were put into it. Give it `Lines` for more than one line."""

    def __str__(self) -> str:
        if self.args and isinstance(self.args[0], Lines):
            return self.args[0]
        first, *others = super().__str__().split("\n")
        # Paddle's errors run over several lines, and a message that quotes one keeps those breaks.
        cause = str(self.__cause__ or self.__context__).split("\n")[1:] if others else []
        quoted, lines = tuple(filter(None, map(str.strip, cause))), [first]
        for line in others:
            if quoted and (not line.strip() or line.strip().startswith(quoted)):
                lines.append(line)
            else:
                lines[-1] += f"\n{line}"
        return Lines.of(lines)


class StrategyError(PrintableError, ValueError):
    """A strategy that is malformed, or that cannot be applied to this model or job."""


class ModelError(PrintableError, ValueError):
    """A model, optimizer or batch that cannot be compiled or run."""


class CheckpointError(PrintableError, ValueError):
    """A checkpoint that is missing, damaged or made for another model."""


class LaunchError(RuntimeError):
    """Processes that were started in a way that cannot make one job of them."""


def raise_interrupt(error: BaseException | None) -> None:
    """Paddle's C++ wraps a Ctrl-C that arrives while it calls Python in an error of its own."""
    for _ in range(16):  # a chain may be a circle
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error and (error.__cause__ or error.__context__)
