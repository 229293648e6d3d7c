"""Running a model: sessions, the sites that can be read and edited, and `attach`."""
