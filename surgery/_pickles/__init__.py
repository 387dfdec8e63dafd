"""Pickles of rewritten models. Importing this package installs the format.

A pickle holds the original modules and the passes, and loading applies the passes again. So it does not
depend on the classes of the engine. Only the edits of users' own passes are stored as they are, since they
may hold trained weights. ``saving`` writes the format, ``loading`` reads it, and ``released`` lets it read
the pickles that hold the engine's classes.
"""

from surgery._pickles import released, saving

saving.install()
released.install()
