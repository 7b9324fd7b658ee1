from ekiden.frontend.limits import *  # noqa: F403
