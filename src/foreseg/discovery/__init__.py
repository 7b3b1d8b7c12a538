"""The parts of `discover`, and of turning what it finds into classes.

A network describes each *cell* of an image (`looking`). Background cells are joined into *regions*,
and the regions of many images into *clusters* (`grouping`). The result is kept in a folder
(`folder`), shown (`gallery`), and read back as labelled data (`naming`).
"""
