"""Running a model a block at a time, to gather what a quantiser needs to know of its inputs."""
