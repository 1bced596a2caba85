"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy, and is shown without a traceback."""
