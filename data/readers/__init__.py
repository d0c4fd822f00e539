"""From the files of each data set, or from objects in memory, to scenes."""
