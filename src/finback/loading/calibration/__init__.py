"""Running a model a block at a time, to gather what GPTQ needs and to apply it."""
