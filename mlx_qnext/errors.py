"""The exceptions that callers need to catch."""


class QNextError(Exception):
    """A problem that the user can put right. The message names the cause and the remedy."""


class ContextError(QNextError):
    """The prompt is longer than the model's context, or than the memory holds."""


class ModelError(QNextError):
    """The model or its files failed while it ran. The request is not at fault."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
